"""Chats that bring out how a template writes thoughts, calls and results."""

import json
from copy import deepcopy


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*cities, content="", **more):
    functions = ({"name": "weather", "arguments": {"city": city}} for city in cities)
    calls = [{"id": f"c{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    results = [
        said("tool", f'{{"{city}": 9}}', tool_call_id=f"c{i}") for i, city in enumerate(cities)
    ]
    return [said("assistant", content, tool_calls=calls, **more), *results]


SYSTEM, QUESTION, NEXT = said("system", "Be brief."), said("user", "Warm?"), said("user", "Sure?")
ANSWER = said("assistant", "No.", reasoning_content="It is 9.")
CHATS = {
    "one question": [QUESTION],
    "reasoning": [SYSTEM, QUESTION, ANSWER, NEXT],
    "a thought in the content": [QUESTION, said("assistant", "<think>\nHm\n</think>\n\nNo."), NEXT],
    "two questions in a row": [QUESTION, NEXT],
    "a call": [SYSTEM, QUESTION, *calling("Tromsø", reasoning_content="Ask.")],
    "two rounds": [QUESTION, *calling("A", content="Wait."), *calling("B"), ANSWER, NEXT],
    "two calls": [QUESTION, *calling("A", "B", reasoning_content="Both.")],
}


def as_text(call):
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def with_text_arguments(messages):
    """As clients send them: the arguments of a call are JSON text."""
    messages = deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = as_text(call)
    return messages
