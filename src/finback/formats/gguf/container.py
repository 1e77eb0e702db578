"""Parses the header of one GGUF file: its metadata keys, and the offsets of its tensors.

Every count and offset is checked against the file's size before anything is allocated for it.
"""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from finback.errors import InputError
from finback.files.text import LFS_POINTER
from finback.quant.codebooks import CODEBOOKS
from finback.quant.encoding import BF16, FP16, FP32, Encoding
from finback.quant.gguf import RECORD_TYPES

MAGIC = b"GGUF"

INT64 = 27  # the one tensor type that is not a weight
_FLOATS = {0: FP32, 1: FP16, 30: BF16}
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# Limits on a header, each several times what any model needs.
_MAX_HEADER_BYTES, _MAX_ENTRIES, _MAX_STRINGS, _MAX_VALUES = 64 << 20, 1 << 16, 1 << 21, 1 << 40
_FIRST_READ = 1 << 20

# Takes an offset and a byte count, and returns those bytes of the file and the file's size.
Peek = Callable[[int, int], tuple[bytes, int]]
T = TypeVar("T")


@dataclass(frozen=True)
class Strings:
    """An array of strings, decoded on demand because a vocabulary has hundreds of thousands."""

    data: bytes
    count: int

    def decode(self) -> list[str]:
        data, unpack, found, end = self.data, _LENGTH.unpack_from, [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + unpack(data, end)[0]
            found.append(data[start:end].decode(errors="replace"))
        return found

    def at(self, index: int) -> str:
        data, unpack, start = self.data, _LENGTH.unpack_from, 0
        for _ in range(index):
            start += 8 + unpack(data, start)[0]
        return Strings(data[start:], 1).decode()[0]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: int
    start: int  # in bytes, from the beginning of the file

    @property
    def encoding(self) -> Encoding:
        if self.type in CODEBOOKS:
            return CODEBOOKS[self.type].widened
        return _FLOATS.get(self.type) or RECORD_TYPES[self.type]

    @property
    def row_bytes(self) -> int:
        """The size of one row in bytes. Each element of a vector counts as a row."""
        columns = self.shape[-1] if len(self.shape) > 1 else 1
        if self.type == INT64:
            return columns * 8
        if self.type in _FLOATS:
            return columns * self.encoding.bits // 8
        block_bytes = (CODEBOOKS.get(self.type) or RECORD_TYPES[self.type]).record
        return columns // self.encoding.block * block_bytes

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape[:-1] or self.shape) * self.row_bytes


@dataclass(frozen=True)
class Header:
    origin: str  # for messages
    keys: dict[str, Any]
    tensors: list[TensorInfo]
    size: int  # of the whole file, in bytes


class Keys:
    """Typed access to those keys of a header that start with `prefix`."""

    def __init__(self, header: Header, prefix: str = "") -> None:
        self.origin, self._keys, self._prefix = header.origin, header.keys, prefix

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Returns the value of a metadata key, after checking that its type is `kind`.

        A missing key is an error unless `default` is given.
        """
        value = self._keys.get(self._prefix + name, default)
        if not isinstance(value, kind):
            fault = "is missing" if value is None else "has the wrong type"
            raise InputError(
                f"{self.origin}: the key {self._prefix}{name} {fault}. Fetch it again."
            )
        return value

    def renamed(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """Returns metadata values as JSON data, under new names.

        `keys` maps each new name to a GGUF key. Keys that the header lacks are skipped.
        """
        found = {name: self._keys.get(self._prefix + key) for name, key in keys.items()}
        return {name: _as_json(value) for name, value in found.items() if value is not None}


def _as_json(value: Any) -> Any:
    """Converts a GGUF metadata value to JSON data.

    An array of integers or booleans becomes a list of at most 4096 integers. No config holds any
    other array, so that becomes the text "an array", for an error message to show.
    """
    if isinstance(value, np.ndarray):
        return value[:4096].astype(int).tolist() if value.dtype.kind in "biu" else "an array"
    return value if isinstance(value, int | float | str) else "an array"


def read_header(origin: str, peek: Peek) -> Header:
    reader = _Reader(origin, peek)
    tensor_count, key_count = reader.count(_MAX_ENTRIES, 24), reader.count(_MAX_ENTRIES, 13)
    keys = {reader.string(): reader.value() for _ in range(key_count)}
    listed = [reader.tensor() for _ in range(tensor_count)]
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise reader.damaged("its alignment is not a power of two")
    base = end = reader.position + -reader.position % alignment
    tensors = [TensorInfo(t.name, t.shape, t.type, base + t.start) for t in listed]
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if tensor.start < end or (tensor.start - base) % alignment:
            raise reader.damaged(f"{tensor.name!r:.80} overlaps another tensor or is not aligned")
        if (end := tensor.stop) > reader.size:
            raise reader.damaged(f"it ends before {tensor.name!r:.80} does")
    return Header(origin, keys, tensors, reader.size)


class _Reader:
    def __init__(self, origin: str, peek: Peek) -> None:
        self._origin, self._peek, self.position = origin, peek, 0
        self._data, self.size = peek(0, _FIRST_READ)
        if self._data.startswith(LFS_POINTER):
            raise InputError(f"{origin} is a Git LFS pointer. Run `git lfs pull` in its folder.")
        if self._take(min(4, self.size)) != MAGIC:
            raise InputError(f"{origin} is not a GGUF file. Fetch it again.")
        if (version := self._number("I")) not in (2, 3):
            raise InputError(
                f"{origin} is not little-endian GGUF of version 2 or 3: it says {version}. "
                "Fetch a newer conversion of the model."
            )

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self._origin} is truncated or damaged: {cause}. Fetch it again.")

    def count(self, limit: int, item_bytes: int) -> int:
        if (count := self._number("Q")) > min(limit, (self.size - self.position) // item_bytes):
            raise self.damaged(
                f"its header has a count of {count:,}, more than the file has room for"
            )
        return int(count)

    def string(self) -> str:
        return self._take(self.count(_MAX_HEADER_BYTES, 1)).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self._number("I")) == _STRING:
            return self.string()
        if kind != _ARRAY:
            number = self._number(self._code(kind))
            # The shortest decimal form restores 0.6, which fp32 stores as 0.60000002.
            return float(str(np.float32(number))) if self._code(kind) == "f" else number
        if (kind := self._number("I")) == _STRING:
            return self._strings(self.count(_MAX_STRINGS, 8))
        dtype = np.dtype("<" + self._code(kind))
        return np.frombuffer(self._take(self.count(_MAX_STRINGS, 1) * dtype.itemsize), dtype)

    def tensor(self) -> TensorInfo:
        name, rank = self.string(), self._number("I")
        shape = tuple(self._number("Q") for _ in range(min(rank, 5)))[::-1]
        if not (1 <= rank <= 4 and 0 < math.prod(shape) <= _MAX_VALUES):
            raise self.damaged(f"{name!r:.80} has no possible shape")
        tensor = TensorInfo(name, shape, self._number("I"), self._number("Q"))
        if (tensor.type, name, rank) == (INT64, "d2t", 1):  # an EAGLE-3 head's vocabulary
            return tensor
        if tensor.type not in _FLOATS.keys() | RECORD_TYPES.keys() | CODEBOOKS.keys():
            raise InputError(
                f"{self._origin}: {name!r:.80} has the tensor type {tensor.type}, which Finback "
                "cannot read. Pick another quantisation of the model, such as Q4_K_M."
            )
        if tensor.encoding.quantized and (rank == 1 or shape[-1] % tensor.encoding.block):
            raise self.damaged(
                f"the rows of {name!r:.80} are not whole blocks of {tensor.encoding}"
            )
        return tensor

    def _strings(self, count: int) -> Strings:
        start = end = self.position
        data, unpack = self._data, _LENGTH.unpack_from
        for _ in range(count):
            if end + 8 > len(data):
                data = self._reach(end + 8)
            end += 8 + unpack(data, end)[0]
        return Strings(self._take(end - start), count)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"a key has the unknown type {kind}")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, count: int) -> bytes:
        self.position += count
        return self._reach(self.position)[self.position - count : self.position]

    def _reach(self, end: int) -> bytes:
        if len(self._data) < end <= min(self.size, _MAX_HEADER_BYTES):
            have = len(self._data)
            self._data += self._peek(have, min(max(end, 4 * have), _MAX_HEADER_BYTES) - have)[0]
        if len(self._data) < end:
            raise self.damaged("its header does not end")
        return self._data
