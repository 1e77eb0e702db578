"""Reads GSM8K problems from a user's file, or downloads them from their publisher."""

import hashlib
import http.client
import logging
import re
import unicodedata
import urllib.request
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from filelock import FileLock

from finback.errors import FinbackError, InputError
from finback.files import storage
from finback.files.records import Record, read_rows

log = logging.getLogger(__name__)

SOURCE = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
SHA256 = {
    "test": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "train": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
}

_SHAPE = 'Each line should be {"question": "...", "answer": "... #### 42"}.'
_NUMBER = r"-?\$?\d[\d,]*(\.\d+)?\.?"


@dataclass(frozen=True)
class Problem:
    question: str
    answer: str  # a worked solution that ends in "#### 42"


def download(split: Literal["test", "train"]) -> Path:
    """Returns the cached file of a GSM8K split, downloading it if it is missing or damaged."""
    path, url = storage.home() / "gsm8k" / f"{split}.jsonl", f"{SOURCE}/{split}.jsonl"
    advice = "Get GSM8K's test.jsonl and train.jsonl another way, and pass --data test.jsonl."
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256[split]:
        return path
    log.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise FinbackError(f"{url} cannot be fetched ({error}). {advice}") from None
    if hashlib.sha256(data).hexdigest() != SHA256[split]:
        raise FinbackError(f"{url} is not the published file: its hash differs. {advice}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")), storage.write_whole(path) as file:
        file.write(data)
    return path


def read_problems(path: Path) -> list[Problem]:
    """Reads problems from JSON Lines, a JSON list or a table."""
    records = read_rows(path, ["question"], plain=False)
    if problems := [_problem(record, f"{path}, {record.place}") for record in records]:
        return problems
    raise InputError(f"{path} holds no problems. {_SHAPE}")


def _problem(record: Record, where: str) -> Problem:
    if record.fault:
        raise InputError(f"{where} {record.fault}. {_SHAPE}")
    fields = record.value if isinstance(record.value, dict) else {}
    fields = {key.strip().lower(): value for key, value in fields.items()}
    question, answer = fields.get("question"), fields.get("answer")
    if type(answer) in (int, float):
        answer = str(answer).removesuffix(".0")
    if not (isinstance(question, str) and question.strip() and isinstance(answer, str)):
        raise InputError(f"{where} lacks a question or an answer. {_SHAPE}")
    if re.search("[\ud800-\udfff]", question + answer):
        raise InputError(f"{where} holds half of a Unicode character. Mend or remove it.")
    if record.kind == "row":
        answer = _from_cell(question, answer, where)
    answer = answer.rstrip()  # scoring compares strings, so a space after the number would count
    if re.fullmatch(_NUMBER, answer.lstrip()):
        answer = f"#### {answer.lstrip()}"
    if not re.search(rf"#### {_NUMBER}\Z", answer):
        raise InputError(f"{where}: the answer does not end in #### and a number. {_SHAPE}")
    return Problem(question, answer)


def _from_cell(question: str, answer: str, where: str) -> str:
    """Converts an answer cell to a plain number, whatever the spreadsheet's number format."""
    if question.lower().rstrip(":") in ("total", "sum"):
        raise InputError(f"{where} is a row of totals, not a question. Delete it.")
    number = "".join(unicodedata.normalize("NFKC", answer).split())
    if re.fullmatch(r"-?([1-9]\d{0,2}(\.\d{3})+(,\d+)?|\d+,(\d\d?|\d{4,}))", number):
        raise InputError(
            f"{where}: {answer} could be read in two ways. Write it as 1200 or as 1.2, or with "
            "#### in front to have it read as it stands."
        )
    if re.fullmatch(r"-?\d[\d,]*(\.\d+)?([eE][-+]?\d\d?)?", number):
        return f"{Decimal(number.replace(',', '')).normalize():f}"
    return answer
