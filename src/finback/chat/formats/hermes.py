"""Qwen's and SmolLM3's, and that of any model which has no format of its own."""

from finback.chat.formats.base import CallMarkup, ChatFormat

FORMAT = ChatFormat(
    marker=None,
    calls=CallMarkup(
        first='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        between='}\n</tool_call>\n<tool_call>\n{"name": "',
        last="}\n</tool_call>",
    ),
)
