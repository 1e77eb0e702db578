"""A file of prompts: lines of text, JSON Lines or a JSON list, as people really save them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.errors import InputError
from finback.text.records import Record, read_records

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
    records = read_records(path, lenient=True)
    rows = [_row(each) for each in records if each.kind != "text" or each.value.strip()]
    if not rows:
        raise InputError(f"{path} holds no prompts. Write one on each line.")
    return rows


def _row(record: Record) -> Row:
    if record.fault:
        return Row(record.number, record.value, error=f"It is not valid JSON ({record.fault}).")
    value = record.value.strip() if record.kind == "text" else record.value
    fields = value if isinstance(value, dict) else {"prompt": value}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    prompt = next((fields[key] for key in _KEYS if fields.get(key) is not None), None)
    name, error = fields.get("id", fields.get("custom_id")), None
    if not (prompt.strip() if isinstance(prompt, str) else prompt and isinstance(prompt, list)):
        prompt, error = value, f"It has no prompt. Give text under one of {', '.join(_KEYS)}."
    elif _UNDECODED.search(json.dumps(prompt, ensure_ascii=False)):
        error = "It is not UTF-8 text. Save the file as UTF-8."
    return Row(record.number, prompt, name, error)
