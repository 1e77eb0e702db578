"""Fixed prompts for measuring drafting. A model wrote them, before any was measured."""

_FIX = "Fix the spelling and grammar in this text. Reply with the corrected text only.\n\n"
_CODE = "Reply with the whole code.\n\n```python\n{}```"

REWRITING = [
    _FIX + "The harbour was quiet when we arived on Tuesday morning. Three fishing boats was tied "
    "up at the quay, and a old man sat mending his nets beside them. He told us that the ferry "
    "would not leave untill the fog had lifted, so we went to look for some breakfast in the town.",
    _FIX
    + "Photosynthesis is the proces by which plants turns light into chemical energy. It takes "
    "place in the chloroplasts, wich contain a green pigment called chlorophyll. Water and carbon "
    "dioxide is converted into glucose, and oxygen is released into the air as a by-product.",
    _FIX + "Dear Ms Novak, thank you for you're letter of 3 March. We are sorry to here that the "
    "parcel was damaged on it's way to you. A replacement will be sent tomorow, and you dont need "
    "to return the broken lamp. Please let us know if there is anything else we can do for you.",
    _FIX + "To make the soup, chop two onion and fry them slowly in butter. Add the potatos, the "
    "leeks and a litre of stock, than let it simmer for twenty minutes. When the vegetables is "
    "soft, blend everything untill smooth, season with salt and pepper, and serve it with bread.",
    _FIX + "The committee met on Friday to discus the new budget. Most members agrees that the "
    "library needs a new roof, but their was no agreement about how to pay for it. The treasurer "
    "will prepare three diffrent proposals, and a vote will be held at the next meeting in June.",
    _FIX + "My brother and me has been learning to sail since last summer. At first we capsized "
    "nearly evry time we went out, but now we can cross the lake in under a hour. Next year we "
    "hopes to buy a small boat of our own and enter the race that the club holds each September.",
    "Rewrite this text in the past tense.\n\nThe train leaves the station at six and climbs slowly "
    "into the hills. Snow lies on the fields, and the windows fog over. A child counts the tunnels "
    "aloud while her father sleeps, and the guard walks through the carriage with a pot of coffee.",
    "Rewrite this text, replacing the name Anna with Maria.\n\nAnna opened the shop at eight, as "
    "she did every day. The baker brought the rolls, and Anna stacked them in the window. By noon "
    "they were all sold, and Anna wrote a note to herself to order twice as many for Saturday.",
    "Rewrite this text in the third person, about a man named Tom.\n\nI woke early and walked down "
    "to the river. I had forgotten my gloves, so I kept my hands in my pockets. At the bridge I "
    "met my neighbour, who told me that the path was flooded, and I turned back towards the "
    "village.",
    "Rewrite this email so that it is more polite.\n\nSend me the sales figures for the last "
    "quarter by Thursday. The ones you sent last week were missing the northern region and the "
    "totals were wrong. I need them for the board meeting on Friday morning, so do not be late.",
    "Add the missing punctuation and capital letters to this text.\n\nthe museum opens at nine on "
    "weekdays and at ten on sundays tickets cost eight euros for adults and four for children "
    "guided tours start every hour in the main hall and last about forty minutes bags must be left "
    "in the cloakroom",
    "Turn this text into a numbered list, keeping its words.\n\nFirst unplug the printer from the "
    "wall. Then open the front cover and remove the empty cartridge. Take the new cartridge out of "
    "its wrapping and shake it gently. Slide it in until it clicks, close the cover, and print a "
    "test page.",
    "Change the spelling in this text from British to American.\n\nThe theatre in the centre of "
    "town has been painted a new colour. Its neighbours had organised a petition in favour of "
    "grey, but the council travelled to several other cities, analysed the costs, and in the end "
    "chose a dark red.",
    "Correct the one factual mistake in this text, and give the whole text again.\n\nThe Earth "
    "goes round the Sun once a year and turns on its axis once a week. Its axis is tilted, which "
    "is why we have seasons. The Moon goes round the Earth about once a month, and its pull causes "
    "the tides.",
    "Rename the variable `t` to `total`. "
    + _CODE.format(
        "def average_price(orders):\n    t = 0\n    count = 0\n    for order in orders:\n"
        "        for item in order['items']:\n            t += item['price'] * item['quantity']\n"
        "            count += item['quantity']\n    if count == 0:\n        return 0\n"
        "    return t / count\n"
    ),
    "Fix the bug in this binary search. "
    + _CODE.format(
        "def search(items, target):\n    low, high = 0, len(items) - 1\n    while low < high:\n"
        "        middle = (low + high) // 2\n        if items[middle] == target:\n"
        "            return middle\n        if items[middle] < target:\n"
        "            low = middle + 1\n        else:\n            high = middle - 1\n    "
        "return -1\n"
    ),
    "Add type hints to this function. "
    + _CODE.format(
        "def count_words(text, ignore):\n    counts = {}\n    for line in text.splitlines():\n"
        "        for word in line.lower().split():\n            if word not in ignore:\n"
        "                counts[word] = counts.get(word, 0) + 1\n    return counts\n"
    ),
    "Fix the syntax errors. "
    + _CODE.format(
        "class Account\n    def __init__(self, owner):\n        self.owner = owner\n"
        "        self.balance = 0\n\n    def deposit(self, amount)\n        if amount <= 0:\n"
        "            raise ValueError('The amount must be positive'\n"
        "        self.balance += amount\n"
    ),
    'Fix this JSON so that it is valid. Reply with the JSON only.\n\n{"title": "Winter timetable", '
    '"stops": ["Harbour", "Market Square" "Hospital", "University",], "first_bus": "05:40", '
    '"last_bus": "23:10" "interval_minutes": 20, "runs_on_sundays": True}',
    "Change this SQL query so that it covers 2024 instead of 2023. Reply with the whole query.\n\n"
    "SELECT customers.name, SUM(orders.amount) AS total\nFROM customers\nJOIN orders ON "
    "orders.customer_id = customers.id\nWHERE orders.year = 2023\nGROUP BY customers.name\n"
    "HAVING SUM(orders.amount) > 1000\nORDER BY total DESC;",
]

FREE_WRITING = [
    "Write a short story about a cartographer who loses her sense of direction.",
    "Describe an autumn market in a small town, for a travel magazine.",
    "Write a letter from a grandfather to a grandchild who is leaving home.",
    "What makes a good teacher? Write a short essay.",
    "Invent a myth that explains why the sea is salty.",
]
