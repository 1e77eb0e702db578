"""A file of prompts: lines of text, JSON Lines or a JSON list, as people really save them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.errors import InputError

_KEYS = ("messages", "prompt", "question", "text", "content", "input")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    number: int  # its line, or its place in a list
    prompt: Any  # text or messages; for a bad row, what stood there
    id: Any = None
    error: str | None = None


def read_prompts(path: Path) -> list[Row]:
    """Only a file that cannot be read at all is an error: a bad row says so itself."""
    text = _text(path)
    lines = [(n, line.strip()) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1)]
    lines = [(number, line.lstrip("\ufeff")) for number, line in lines if line]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    whole = _parsed(text) if is_json or text.lstrip().startswith(("[", "{")) else None
    if isinstance(whole, list) and not (whole and _is_message(whole[0])):
        rows = [_row(number, record) for number, record in enumerate(whole, 1)]
    elif isinstance(whole, dict):
        rows = [_row(1, whole)]
    elif lines and lines[0][1] == "[" and is_json:
        raise InputError(f"{path} begins as a JSON list, but is not valid JSON. Mend it.")
    elif is_json or any(isinstance(_parsed(line), dict) for _, line in lines[:2]):
        rows = [_json_row(number, line) for number, line in lines]
    else:
        rows = [_row(number, line) for number, line in lines]
    if not rows:
        raise InputError(f"{path} holds no prompts. Write one on each line.")
    return rows


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        text = data.decode(encoding, "surrogateescape" if "8" in encoding else "strict")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as UTF-8, with a prompt on each line.")
    return text.rstrip("\x1a")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_message(record: Any) -> bool:
    return isinstance(record, dict) and "role" in record


def _json_row(number: int, line: str) -> Row:
    record = _parsed(line.removesuffix(","))
    return (
        Row(number, line, error="It is not valid JSON.") if record is None else _row(number, record)
    )


def _row(number: int, record: Any) -> Row:
    fields = record if isinstance(record, dict) else {"prompt": record}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    prompt = next((fields[key] for key in _KEYS if fields.get(key) is not None), None)
    name, error = fields.get("id", fields.get("custom_id")), None
    if not (isinstance(prompt, list) or (isinstance(prompt, str) and prompt.strip())):
        prompt, error = record, f"It has no prompt. Give text under one of {', '.join(_KEYS)}."
    elif _UNDECODED.search(json.dumps(prompt, ensure_ascii=False)):
        error = "It is not UTF-8 text. Save the file as UTF-8."
    return Row(number, prompt, name, error)
