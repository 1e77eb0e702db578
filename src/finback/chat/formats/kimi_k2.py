"""The chat format of Kimi K2, where a chat's Nth tool call has the id `functions.NAME:N`."""

import json
from dataclasses import replace
from itertools import count
from typing import Any

from finback.chat.formats.base import ChatFormat
from finback.chat.formats.markup import CallMarkup, Literals
from finback.chat.messages import ToolCall, Turn, with_results
from finback.options.sampling import SamplingParams

_SECTION, _PREFIX = "<|tool_calls_section_begin|>", "functions."


class _Calls(CallMarkup):
    def write_call(self, call: ToolCall, index: int) -> str:
        return f"{call.name}:{index}{self.middle}{call.arguments}"

    def read_name(self, text: str) -> tuple[str, str] | None:
        found = super().read_name(text)
        return found and (found[0].rpartition(":")[0], found[1])

    def name_rule(self, name: str, literals: Literals) -> str:
        # One lexeme, since a name may itself have a colon and digits.
        return f"/{name.replace('.', '[.]')}:[0-9]{{1,6}}/ {literals.loose(self.middle)}"


class _Kimi(ChatFormat):
    def variables(self, params: SamplingParams) -> dict[str, Any]:
        return {"thinking": params.think != "off"}

    def template_turns(self, turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
        """Rewrites tool call ids in Kimi's own form, since the model would imitate a client's."""
        written, numbers = [], count()
        for turn, calls in with_results(turns):
            renamed, answers = [], []
            for call, results in calls:
                id = f"{_PREFIX}{call['function']['name']}:{next(numbers)}"
                renamed.append(call | {"id": id})
                answers += [result | {"tool_call_id": id} for result in results]
            written += [turn | {"tool_calls": renamed} if calls else turn, *answers]
        return written

    def template_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Sorts each tool's keys, as the model's own tokenizer class does."""
        return list(json.loads(json.dumps(tools, sort_keys=True)))


FORMAT = _Kimi(
    marker="<|im_middle|>",
    padding="",
    calls=_Calls(
        first=f"{_SECTION}<|tool_call_begin|>{_PREFIX}",
        middle="<|tool_call_argument_begin|>",
        between=f"<|tool_call_end|><|tool_call_begin|>{_PREFIX}",
        last="<|tool_call_end|><|tool_calls_section_end|>",
        gap="",
        compact=True,
    ),
    ends_thought=(_SECTION,),
    lists_tools=True,
    sampling=SamplingParams(temperature=0.6),  # Moonshot's advice
)
THINKING_FORMAT = replace(
    FORMAT, template="<think>", always_thinks=True, sampling=SamplingParams(temperature=1.0)
)
