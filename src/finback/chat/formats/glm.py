"""The chat format of GLM-4.7."""

from finback.chat.formats.tagged import TaggedCalls, TaggedFormat
from finback.options.sampling import SamplingParams

FORMAT = TaggedFormat(
    marker="<|observation|>",
    template="<arg_key>",
    padding="",
    calls=TaggedCalls(
        first="<tool_call>",
        middle="",
        key="<arg_key>",
        value="</arg_key><arg_value>",
        end="</arg_value>",
        between="</tool_call><tool_call>",
        last="</tool_call>",
        gap="",
        stop="<|observation|>",
        result=("<tool_response>", "</tool_response>"),
    ),
    sampling=SamplingParams(temperature=1.0, top_p=0.95),  # Z.ai's advice
)
