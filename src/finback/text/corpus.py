"""Text to calibrate or to score on: a plain file, or JSON Lines."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finback.errors import InputError
from finback.text.prompt import Prompter
from finback.text.tokenizer import Tokenizer

WINDOW = 512

_CHARACTERS_PER_TOKEN = 12  # more than any text has, so that reading may stop there


def read_windows(
    file: str | os.PathLike[str],
    tokenizer: Tokenizer,
    prompter: Prompter,
    tokens: int,
    context: int,
) -> list[list[int]]:
    """Up to so many of the file's first tokens, in windows that each begin as a prompt does."""
    path, text = Path(file).expanduser(), ""
    try:
        for piece in _pieces(path, tokenizer, prompter):
            text += piece
            if len(text) > tokens * _CHARACTERS_PER_TOKEN:
                break
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")

    opening = tokenizer.encode_prompt("")
    ids = tokenizer.encode_prompt(text.strip())[len(opening) :][:tokens]
    size = max(1, min(WINDOW, context) - len(opening))
    if len(ids) < 2:
        raise InputError(f"{path} holds next to no text. Give a file with a few pages of it.")
    return [opening + ids[start : start + size] for start in range(0, len(ids), size)]


def _pieces(path: Path, tokenizer: Tokenizer, prompter: Prompter) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        lines = itertools.dropwhile(lambda line: line[1].isspace(), enumerate(file, 1))
        first = list(itertools.islice(lines, 1))
        lines_in = itertools.chain(first, lines)
        suffix = path.suffix.lower()
        if suffix == ".json" and first and first[0][1].lstrip().startswith("["):
            records = enumerate(_parsed("".join(line for _, line in lines_in), str(path)), 1)
            named = ((f"{path}, entry {number}", record) for number, record in records)
        elif suffix in (".jsonl", ".ndjson", ".json") or (first and _is_object(first[0][1])):
            places = ((f"{path}, line {n}", line) for n, line in lines_in if line.strip())
            named = ((where, _parsed(line, where)) for where, line in places)
        else:
            yield from (line for _, line in lines_in)
            return
        for where, record in named:
            yield _text_of(record, where, tokenizer, prompter) + "\n\n"


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({error}).") from None


def _text_of(record: Any, where: str, tokenizer: Tokenizer, prompter: Prompter) -> str:
    """A string; or an object's `text`, else its `messages` as a chat, else all its strings."""
    fields = record if isinstance(record, dict) else {"text": record}
    if isinstance(fields.get("text"), str):
        return str(fields["text"])
    if "messages" in fields:
        try:
            return tokenizer.decode(prompter.prompt(fields["messages"]).tokens)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if strings := [value for value in fields.values() if isinstance(value, str)]:
        return "\n".join(strings)
    raise InputError(f'{where} holds no text. Write it as {{"text": "..."}}.')
