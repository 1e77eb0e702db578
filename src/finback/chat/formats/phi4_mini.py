"""The chat format of Phi-4-mini, whose templates read tools from the system message."""

import json
from dataclasses import replace
from typing import Any

from finback.chat.formats.base import ChatFormat
from finback.chat.formats.markup import CallMarkup
from finback.chat.messages import Turn
from finback.options.sampling import SamplingParams


class _Phi4Mini(ChatFormat):
    def template_turns(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        if not tools:
            return turns
        if not turns or turns[0]["role"] != "system":
            turns = [{"role": "system", "content": ""}, *turns]
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        return [turns[0] | {"tools": listed}, *turns[1:]]


FORMAT = _Phi4Mini(
    marker="<|/tool_call|>",
    calls=CallMarkup(
        first='<|tool_call|>[{"name": "',
        middle='", "arguments": ',
        between='}, {"name": "',
        last="}]<|/tool_call|>",
        gap="",
        compact=True,
    ),
    lists_tools=True,
)
# Its think tags are ordinary text, so only the system prompt in its template identifies it.
REASONING_FORMAT = replace(
    FORMAT,
    template="Phi, an AI math expert",
    thinks=True,
    sampling=SamplingParams(temperature=0.8, top_p=0.95),  # Microsoft's advice
)
