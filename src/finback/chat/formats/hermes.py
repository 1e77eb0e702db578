"""The Hermes chat format, used by Qwen, SmolLM3 and any model without a format of its own."""

from dataclasses import replace

from finback.chat.formats.base import CallMarkup, ChatFormat
from finback.options.sampling import SamplingParams

FORMAT = ChatFormat(
    marker=None,
    calls=CallMarkup(
        first='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        between='}\n</tool_call>\n<tool_call>\n{"name": "',
        last="}\n</tool_call>",
    ),
)
PHI4_REASONING_FORMAT = replace(
    FORMAT,
    marker="<|im_sep|>",
    template="<think>",
    sampling=SamplingParams(temperature=0.8, top_k=50, top_p=0.95),  # Microsoft's advice
)
