"""Reads a file of prompts: lines of text, a table, JSON Lines or a JSON list."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.errors import InputError
from finback.files.records import Record, read_rows
from finback.files.table import plain_name

log = logging.getLogger(__name__)

_CHATS = ("messages", "conversations")
_TEXTS = ("prompt", "instruction", "question", "text", "content", "input")
_MATERIAL = ("context", "input")  # fields with the text that a question is about
_SYSTEM, _IDS = ("system", "system_prompt", "system prompt"), ("id", "custom_id")
_SHAREGPT = {"human": "user", "gpt": "assistant"}
_UNDECODED = re.compile("[\udc80-\udcff]")

Fields = dict[str, Any]


@dataclass(frozen=True)
class Row:
    number: int  # its line, or its place in a list
    prompt: Any  # text or messages; for a bad row, its raw value
    id: Any = None
    error: str | None = None
    request: Fields | None = None  # the other fields of a row in OpenAI's batch layout


def read_prompts(path: Path, column: str | None = None, *, keeps_last: bool = False) -> list[Row]:
    """Reads a file's prompts. A bad row gets its own error, and only an unreadable file raises.

    A chat's final reference answer is dropped, unless `keeps_last` is set.
    """
    keys = [plain_name(column)] if column else [*_CHATS, *_TEXTS]
    try:
        records = read_rows(path, keys, lenient=True)
    except InputError as error:
        advice = " Name the column with --prompt-column, or for one prompt a line use a .txt file."
        raise InputError(f"{error}{advice * (error.param == 'column')}") from None
    rows, unused = [], dict[str, None]()
    for record in records:
        if record.kind == "text" and column:
            raise InputError(f"{path} is not a table with a column named {column}.")
        if record.kind != "text" or record.value.strip():
            fields = _fields(record)
            rows.append(row := _row(record, fields, keys, keeps_last))
            unused |= dict.fromkeys(() if row.error else fields)
    if not rows:
        raise InputError(f"{path} holds no prompts. Write one on each line.")
    if unused:
        log.info("The model is not shown these fields of %s: %s.", path, ", ".join(unused))
    return rows


def _fields(record: Record) -> Fields:
    value = record.value.strip() if record.kind == "text" else record.value
    fields = value if isinstance(value, dict) else {"prompt": value}
    fields = {plain_name(key): each for key, each in fields.items()}
    if fields.get("instruction", True) in (None, ""):  # `input` alone is then not a prompt
        fields.pop("input", None)
    return {key: each for key, each in fields.items() if each not in (None, "")}


def _row(record: Record, fields: Fields, keys: list[str], keeps_last: bool) -> Row:
    """Builds a row from a record, and removes the fields that it uses from `fields`."""
    if record.fault:
        return Row(record.number, record.value, error=f"It {record.fault}.")
    name, request = _take(fields, _IDS), None
    if isinstance(fields.get("body"), dict) and not fields.keys() & keys:
        request = dict(fields.pop("body"))
        fields["messages"] = request.pop("messages", None)
        for envelope in ("method", "url"):
            fields.pop(envelope, None)
    prompt, error = _prompt(fields, keys), None
    # In OpenAI's batch layout, a final assistant message is continued, as it is in a request.
    if isinstance(prompt, list) and request is None and not keeps_last:
        prompt = _without_answer(prompt)
    if not (prompt.strip() if isinstance(prompt, str) else prompt and isinstance(prompt, list)):
        prompt, error = record.value, f"It has no prompt. Give text under one of {', '.join(keys)}."
    elif system := _take(fields, _SYSTEM):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = [{"role": "system", "content": system}, *turns]
    if not error and _UNDECODED.search(json.dumps(prompt, ensure_ascii=False)):
        error = "It is not UTF-8 text. Save the file as UTF-8."
    return Row(record.number, prompt, name, error, request)


def _prompt(fields: Fields, keys: list[str]) -> Any:
    prompt = _take(fields, keys)
    if isinstance(prompt, list):
        return _from_sharegpt(prompt)
    if not isinstance(prompt, str):
        return prompt
    material = (fields.pop(key) for key in _MATERIAL if key in fields)
    texts = (m if isinstance(m, str) else json.dumps(m, ensure_ascii=False) for m in material)
    return "\n\n".join([prompt, *texts])


def _from_sharegpt(turns: list[Any]) -> list[Any]:
    if not all(isinstance(turn, dict) and isinstance(turn.get("from"), str) for turn in turns):
        return turns
    return [{"role": _SHAREGPT.get(t["from"], t["from"]), "content": t.get("value")} for t in turns]


def _without_answer(chat: list[Any]) -> list[Any]:
    is_answered = chat and isinstance(chat[-1], dict) and chat[-1].get("role") == "assistant"
    return chat[:-1] if is_answered else chat


def _take(fields: Fields, keys: tuple[str, ...] | list[str]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)
