"""The chat formats."""

from finback.chat.formats import deepseek_r1, hermes
from finback.chat.formats.base import ChatFormat
from finback.tokenizer.tokenizer import Tokenizer

DEFAULT_FORMAT = hermes.FORMAT
CHAT_FORMATS = [
    deepseek_r1.FORMAT,
]


def chat_format_of(tokenizer: Tokenizer) -> ChatFormat:
    return next((each for each in CHAT_FORMATS if each.marker in tokenizer.markers), DEFAULT_FORMAT)
