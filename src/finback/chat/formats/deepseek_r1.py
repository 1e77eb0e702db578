"""The chat format of DeepSeek-R1 and its distills."""

from finback.chat.formats.base import CallMarkup, ChatFormat
from finback.options.sampling import SamplingParams

_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"

FORMAT = ChatFormat(
    marker=_ASSISTANT,
    calls=CallMarkup(
        first="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n",
        between="\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        last="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        gap="",
        result=("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
        results=("<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"),
        turn_markers=(_USER, _ASSISTANT),
        template_writes_calls=False,  # R1's templates drop some calls
    ),
    always_thinks=True,
    takes_repeats=False,  # no special token ends a user's turn
    template_continues=False,  # R1's templates would leave out the empty thought
    sampling=SamplingParams(temperature=0.6, top_p=0.95),  # DeepSeek's advice
)
