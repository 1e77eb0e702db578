"""The chat format of DeepSeek-V3.1: R1's tokens, a thinking switch, and simpler tool calls."""

from typing import Any

from finback.chat.formats import deepseek_r1
from finback.chat.formats.base import ChatFormat
from finback.chat.formats.markup import CallMarkup
from finback.options.sampling import SamplingParams


class _Calls(CallMarkup):
    def continues_turn(self, prompt: str) -> bool:
        return prompt.endswith(self.result[1])


class _DeepSeekV31(ChatFormat):
    def variables(self, params: SamplingParams) -> dict[str, Any]:
        return {"thinking": params.think != "off"}


FORMAT = _DeepSeekV31(
    marker=deepseek_r1.FORMAT.marker,
    template=r"\bthinking is defined",
    padding="",
    calls=_Calls(
        first="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
        middle="<｜tool▁sep｜>",
        between="<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
        last="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        gap="",
        compact=True,
        result=deepseek_r1.FORMAT.calls.result,
    ),
    takes_repeats=False,  # no special token ends a user's turn
    sampling=deepseek_r1.FORMAT.sampling,
)
