"""Adds an instruction to a question, so that the model knows the required format of its answer."""

import json
from dataclasses import replace

from finback.chat.messages import Message
from finback.chat.tools import Tools
from finback.options import SamplingParams


def with_instruction(
    chat: list[Message], params: SamplingParams, tools: Tools | None
) -> list[Message]:
    """Returns the chat with the answer's required format added to the last user message.

    The instruction goes there so that everything before it stays in the prefix cache.
    """
    questions = [index for index, message in enumerate(chat) if message.role == "user"]
    if not questions or (tools and tools.required):
        return chat
    question = chat[questions[-1]]
    if params.formats:
        instruction = _describing_the_form(params) if params.show_schema else ""
    else:  # votes can be counted only if all replies mark their answer the same way
        needs_box = params.votes > 1 and not tools and "\\boxed" not in question.content
        instruction = "End with your final answer, as short as it can be, in \\boxed{}." * needs_box
    if not instruction:
        return chat
    asked = replace(question, content=f"{question.content}\n\n{instruction}")
    return [asked if index == questions[-1] else message for index, message in enumerate(chat)]


def _describing_the_form(params: SamplingParams) -> str:
    """Describes the schema, regex or choices to the model, as a grammar can only forbid tokens."""
    from finback.chat.schemas import check_size, given_schema

    check_size([params.regex, params.choice, params.grammar])
    if params.regex is not None:
        return f"Answer with text that matches this regular expression: {params.regex}"
    if params.grammar is not None:
        return f"Answer with text that follows this grammar:\n{params.grammar}"
    if params.choice is not None:
        return f"Answer with exactly one of these: {json.dumps(params.choice, ensure_ascii=False)}"
    if (schema := given_schema(params.json_schema)[0]) in ({}, {"type": "object"}):
        return "Answer with a JSON object." if schema else "Answer in JSON."
    return f"Answer with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
