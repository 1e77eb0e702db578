"""Fixed prompts for measuring a draft head. A model wrote them, before any was measured."""

from benchmarks.drafting_prompts import REWRITING
from benchmarks.thought import MATHS, OTHER, QUESTIONS

CHINESE, UNGUESSABLE = "Chinese", "Nothing to guess"

TASKS = {
    MATHS: [
        *(question for kind, question in QUESTIONS if kind == MATHS),
        "A train of 200 m passes a pole in 8 seconds. How long does it take over a 550 m bridge?",
        "Find all real x with x^4 - 13x^2 + 36 = 0.",
        "Nora sells 45 tickets on Friday, twice as many on Saturday and 20 fewer than that on "
        "Sunday. Each costs $6, and she keeps 15%. How much does she keep?",
        "What is the sum of all two-digit numbers that leave a remainder of 3 when divided by 7?",
    ],
    OTHER: [
        *(question for kind, question in QUESTIONS if kind == OTHER),
        "Write a JavaScript function that turns a number of seconds into text like 1h 05m 09s.",
        "Why are there no tall trees above a certain height on mountains?",
        "What did the Hanseatic League trade, and why did it decline?",
        "I am moving to a town where I know nobody. How do I make friends there?",
    ],
    "Rewriting": REWRITING[:4],
    CHINESE: [
        "请介绍一下长城的历史。",
        "怎样才能养成早起的习惯？",  # noqa: RUF001
        "写一段描写江南春天的文字。",
        "猫和狗作为宠物各有什么优缺点？",  # noqa: RUF001
    ],
    # These are sampled at a temperature of 5, which makes any reply a string of random tokens.
    UNGUESSABLE: ["Say anything.", "List some words.", "Go on.", "Surprise me."],
}
