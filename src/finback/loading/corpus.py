"""Reads the text for calibration or for scoring, from a plain file or JSON Lines."""

import os
from pathlib import Path

from finback.chat.prompt import PromptBuilder
from finback.errors import InputError
from finback.files.records import Record, read_records
from finback.tokenizer.tokenizer import Tokenizer, valid_text

WINDOW = 512

_CHARACTERS_PER_TOKEN = 12  # an upper bound, so that reading can stop early


def read_windows(
    file: str | os.PathLike[str],
    tokenizer: Tokenizer,
    prompter: PromptBuilder,
    tokens: int,
    context: int,
) -> list[list[int]]:
    """Tokenises a text file, and splits the result into windows that fit the context.

    `tokens` limits how many of the file's tokens are used. Each window starts with the tokens that
    begin every prompt, such as BOS.
    """
    path, pieces, length = Path(file).expanduser(), [], 0
    for record in read_records(path):
        try:
            pieces.append(_text_of(record, tokenizer, prompter))
        except InputError as error:
            raise InputError(f"{path}, {record.place}: {error}") from None
        if (length := length + len(pieces[-1])) > tokens * _CHARACTERS_PER_TOKEN:
            break

    opening = tokenizer.encode_prompt("")
    ids = tokenizer.encode_prompt("".join(pieces).strip())[len(opening) :][:tokens]
    size = max(1, min(WINDOW, context) - len(opening))
    if len(ids) < 2:
        raise InputError(f"{path} holds next to no text. Give a file with a few pages of it.")
    return [opening + ids[start : start + size] for start in range(0, len(ids), size)]


def _text_of(record: Record, tokenizer: Tokenizer, prompter: PromptBuilder) -> str:
    """Returns the text of one record of a corpus file.

    That is the record's `text` field if it has one, or else its `messages` rendered as a chat, or
    else all its strings joined.
    """
    if record.kind == "text":
        return str(record.value)
    if record.fault:
        raise InputError(f"It {record.fault}.")
    key = "messages" if isinstance(record.value, list) else "text"
    fields = record.value if isinstance(record.value, dict) else {key: record.value}
    if isinstance(fields.get("text"), str):
        text = fields["text"]
    elif "messages" in fields:
        text = tokenizer.decode(prompter.prompt(fields["messages"]).tokens)
    elif strings := [value for value in fields.values() if isinstance(value, str)]:
        text = "\n".join(strings)
    else:
        raise InputError('It holds no text. Write it as {"text": "..."}.')
    return valid_text(text) + "\n\n"
