"""Reads and writes safetensors files a few rows at a time.

The safetensors library only validates a file here. To read one it would map the whole file, which
counts as used memory, and to write one it would need every tensor at once.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
from numpy.typing import NDArray

from finback.errors import InputError
from finback.files.text import refuse_lfs_pointer
from finback.quant.encoding import BF16, FP16, FP32, Bytes, Encoding

_ENCODINGS = {"F32": FP32, "F16": FP16, "BF16": BF16}
_DATA_ALIGNMENT = 4096


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the beginning of the file
    stop: int
    window: slice | None = None  # the byte range within each row, if only some columns are wanted

    @property
    def encoding(self) -> Encoding:
        if self.dtype not in _ENCODINGS:
            raise InputError(
                f"{self.path}: {self.name} is stored as {self.dtype}, but only "
                f"{', '.join(_ENCODINGS)}, FP8 e4m3 and MXFP4 can be read. Open the original model."
            )
        return _ENCODINGS[self.dtype]

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        dtype = self.encoding.dtype
        return self.bytes(start, stop).view(dtype).reshape(stop - start, *self.shape[1:])

    def bytes(self, start: int, stop: int) -> Bytes:
        """Returns the raw bytes of the rows from `start` to `stop`."""
        size = (self.stop - self.start) // (self.shape[0] if self.shape else 1)
        offset = self.start + start * size
        if self.window is None:
            return np.fromfile(self.path, np.uint8, (stop - start) * size, offset=offset)
        # Mapped, so that only the pages which hold these columns are read.
        rows = np.memmap(self.path, np.uint8, "r", offset, (stop - start, size))
        return np.array(rows[:, self.window]).ravel()

    def unstack(self) -> list[Self]:
        """Splits the tensor along its first axis, like torch.unbind."""
        size = (self.stop - self.start) // self.shape[0]
        starts = (self.start + index * size for index in range(self.shape[0]))
        return [replace(self, shape=self.shape[1:], start=at, stop=at + size) for at in starts]

    def columns(self, start: int, count: int) -> Self:
        own = self.window or slice(0, (self.stop - self.start) // self.shape[0])
        each = (own.stop - own.start) // self.shape[1]
        window = slice(own.start + start * each, own.start + (start + count) * each)
        return replace(self, shape=(self.shape[0], count), window=window)


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns a safetensors file's tensors and metadata, after checking that it is complete."""
    refuse_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        start, stop = (8 + length + offset for offset in entry["data_offsets"])
        tensors[name] = StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), start, stop)
    return tensors, metadata


def byte_header(shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, str]) -> bytes:
    """Returns the safetensors header for uint8 tensors whose bytes follow in this order."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape)
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _DATA_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
