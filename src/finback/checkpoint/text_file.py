"""The one way from bytes to text: UTF-8, -16 or -32, with a byte-order mark or without, and with
any line ends, which all become a newline."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from finback.errors import InputError

_END_OF_FILE = "\x1a"  # which `copy` on Windows appends
_LFS_POINTER = "version https://git-lfs"


def read_text(path: Path) -> str:
    return "".join(_read(path, whole=True, lenient=False))


def read_lines(path: Path, *, lenient: bool = False) -> Iterator[str]:
    """With their ends, as they are asked for. `lenient` keeps bytes that are not UTF-8, as lone
    surrogates, for a reader that can go on past a bad line."""
    return _read(path, whole=False, lenient=lenient)


def decode_lines(stream: BinaryIO, origin: str, *, lenient: bool = False) -> Iterator[str]:
    """The same for a stream, such as standard input, which is left open."""
    return _decode(stream, origin, whole=False, lenient=lenient)


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise not_json(path, error) from None


def not_json(path: Path, error: Exception) -> InputError:
    """Quotes the place, which shows a comment, a fence or a stray comma for what it is."""
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        near = " ".join(error.doc[max(0, error.pos - 24) : error.pos + 24].split())
        cause = f"{error.msg}, in line {error.lineno} near {near!r}"
        cause = cause if error.doc.strip() else "it is empty"
    return InputError(f"{path} is not valid JSON ({cause}). Mend or replace it.")


def refuse_lfs_pointer(path: Path) -> None:
    """For a file that should not be text."""
    with path.open("rb") as file:
        _refuse_pointer(file.read(len(_LFS_POINTER)), str(path))


def _refuse_pointer(head: bytes, origin: str) -> None:
    if head.startswith(_LFS_POINTER.encode()):
        raise InputError(
            f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
        )


def _read(path: Path, *, whole: bool, lenient: bool) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            yield from _decode(file, str(path), whole=whole, lenient=lenient)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _decode(stream: BinaryIO, origin: str, *, whole: bool, lenient: bool) -> Iterator[str]:
    buffered = stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(stream)  # type: ignore[type-var]
    _refuse_pointer(head := buffered.peek(), origin)
    errors = "surrogateescape" if lenient else "strict"
    text = io.TextIOWrapper(buffered, json.detect_encoding(head), errors)
    try:
        for piece in [text.read()] if whole else iter(text.readline, ""):
            if "\0" in piece:
                raise InputError(f"{origin} is not UTF-8 text: it has NULs. Save it as UTF-8.")
            yield piece.rstrip(_END_OF_FILE)
    except UnicodeDecodeError as error:
        near = ascii(error.object[max(0, error.start - 12) : error.end + 12])[1:]
        raise InputError(f"{origin} is not UTF-8 text: it has {near}. Save it as UTF-8.") from None
    finally:
        text.detach()  # or dropping a wrapper would close the stream
        if buffered is not stream:
            buffered.detach()
