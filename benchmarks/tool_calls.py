"""Counts correct tool calls under `tool_choice: "auto"`, by two routes.

One is Finback's chat route. The other sends /v1/completions the prompt that transformers renders
from the model's own template.
"""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai
from transformers import AutoTokenizer

from benchmarks.serve import running
from benchmarks.workspace import say

Call = tuple[str, Any]


def function(name: str, description: str, optional: int = 0, **types: str) -> dict[str, Any]:
    """Returns a tool definition whose last `optional` arguments may be left out."""
    properties = {key: {"type": kind} for key, kind in types.items()}
    required = list(types)[: len(types) - optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    described = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


SHOP = [
    function("find_order", "Find a customer's latest order.", customer="string"),
    function("track_parcel", "Say where the parcel of an order is.", order_id="string"),
]
EDITOR = [
    function(
        "read_file", "Read a file.", 2, path="string", end_line="integer", start_line="integer"
    ),
    function("list_files", "List the files in a folder.", folder="string"),
]
TRAVEL = [
    function("weather", "The weather now in a city.", city="string"),
    function(
        "convert", "Convert between currency codes.", amount="number", old="string", new="string"
    ),
]
HOME = [
    function("set_light", "Switch a room's light.", room="string", on="boolean"),
    function("set_timer", "Start a timer.", minutes="integer"),
    function("clock", "The time now."),
]

# A model wrote these and their right calls, before any was measured.
REQUESTS: list[tuple[list[Any], str, list[Call]]] = [
    (SHOP, "Where is Ada Lovelace's latest order?", [("find_order", {"customer": "Ada Lovelace"})]),
    (SHOP, "Track order A-1047.", [("track_parcel", {"order_id": "A-1047"})]),
    (SHOP, "What did Émile Zola buy last?", [("find_order", {"customer": "Émile Zola"})]),
    (SHOP, "Has B-77 arrived? That's my order.", [("track_parcel", {"order_id": "B-77"})]),
    (SHOP, "Thanks, that is all for today.", []),
    (
        EDITOR,
        "Show lines 10 to 20 of main.py.",
        [("read_file", {"path": "main.py", "start_line": 10, "end_line": 20})],
    ),
    (EDITOR, "What is in the folder src/utils?", [("list_files", {"folder": "src/utils"})]),
    (EDITOR, "Open README.md.", [("read_file", {"path": "README.md"})]),
    (EDITOR, "Read a.log from line 300 on.", [("read_file", {"path": "a.log", "start_line": 300})]),
    (EDITOR, "In one sentence, what does JSON stand for?", []),
    (TRAVEL, "Do I need an umbrella in Bergen?", [("weather", {"city": "Bergen"})]),
    (
        TRAVEL,
        "How much is 250 USD in EUR?",
        [("convert", {"amount": 250, "old": "USD", "new": "EUR"})],
    ),
    (
        TRAVEL,
        "Get the weather in both Oslo and Lima.",
        [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})],
    ),
    (TRAVEL, "¿Qué tiempo hace en Madrid?", [("weather", {"city": "Madrid"})]),
    (TRAVEL, "What is the capital of Italy?", []),
    (HOME, "Turn off the kitchen light.", [("set_light", {"room": "kitchen", "on": False})]),
    (HOME, "Set a timer for a quarter of an hour.", [("set_timer", {"minutes": 15})]),
    (HOME, "What time is it?", [("clock", {})]),
    (HOME, "It's too dark in the bedroom.", [("set_light", {"room": "bedroom", "on": True})]),
    (HOME, "Wake me in two hours.", [("set_timer", {"minutes": 120})]),
]


def through_chat(client: openai.OpenAI, think: bool, tools: Any, question: str, **rest: Any) -> Any:
    reply = client.chat.completions.create(
        messages=[{"role": "user", "content": question}],
        tools=tools,
        tool_choice="auto",
        extra_body={"chat_template_kwargs": {"enable_thinking": think}},
        **rest,
    )
    calls = [call.function for call in reply.choices[0].message.tool_calls or ()]
    try:
        return [(call.name, json.loads(call.arguments)) for call in calls]
    except ValueError:  # it ran out of tokens
        return None


def through_own_prompt(
    client: openai.OpenAI, tokenizer: Any, think: bool, tools: Any, question: str, **rest: Any
) -> Any:
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        tools=tools,
        enable_thinking=think,
        add_generation_prompt=True,
    )["input_ids"]
    answer = client.completions.create(prompt=prompt, **rest).choices[0].text.split("</think>")[-1]
    try:
        calls = map(json.loads, re.findall(r"<tool_call>(.*?)</tool_call>", answer, re.DOTALL))
        return [(call["name"], call.get("arguments", {})) for call in calls]
    except (ValueError, KeyError, TypeError):
        return None


def count_right(ask: Any, model: str) -> int:
    def is_right(seed: int) -> bool:
        tools, question, wanted = REQUESTS[seed]
        made = ask(tools, question, model=model, seed=seed, max_tokens=1024)
        if made != wanted:
            say(f"{question} {made}")
        return made == wanted

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return sum(pool.map(is_right, range(len(REQUESTS))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="a Hub id or a folder")
    parser.add_argument("--thinking", nargs="+", choices=["off", "on"], default=["off", "on"])
    arguments = parser.parse_args()
    model = arguments.model
    tokenizer = AutoTokenizer.from_pretrained(model)
    print(f"| Right of {len(REQUESTS)} | Finback's chat | The model's own prompt |\n|---|---|---|")
    with running(sys.executable, "-m", "finback", "serve", model) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)
        for think in (mode == "on" for mode in arguments.thinking):
            ours = count_right(partial(through_chat, client, think), model)
            own = count_right(partial(through_own_prompt, client, tokenizer, think), model)
            print(f"| Thinking {'on' if think else 'off'} | {ours} | {own} |", flush=True)


if __name__ == "__main__":
    main()
