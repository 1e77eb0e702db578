"""Reads the rows of a GGUF file's tensors."""

import math
import os
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from finback.errors import FinbackError, InputError
from finback.formats.gguf.container import INT64, TensorInfo
from finback.quant.codebooks import CODEBOOKS
from finback.quant.encoding import Bytes, Encoding, Rows
from finback.quant.records import Records, RecordType


class Shard:
    """One file of a model. It is kept open, so the model still works if the file is deleted."""

    def __init__(self, name: str) -> None:
        self.name, self._lock = name, threading.Lock()

    def open(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        self._stamp = self._current_stamp()
        weakref.finalize(self, self._file.close)

    def read(self, start: int, count: int) -> Bytes:
        data = np.empty(count, np.uint8)
        with self._lock:
            self._file.seek(start)
            is_whole = self._file.readinto(data.data) == count
        if not is_whole or self._current_stamp() != self._stamp:
            raise FinbackError(f"{self._path} has been overwritten since it was opened.")
        return data

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Tensor:
    """A GGUF tensor as a Weight. A stack of matrices becomes one matrix with all their rows."""

    shard: Shard
    info: TensorInfo

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.info.shape
        return (math.prod(leading), columns) if leading else (columns,)

    @property
    def encoding(self) -> Encoding:
        return self.info.encoding

    def integers(self) -> list[int]:
        """Reads a vector of 64-bit integers."""
        if self.info.type != INT64:
            raise InputError(f"{self.shard.name}: {self.info.name} is not a list of integers.")
        data = self.shard.read(self.info.start, self.info.stop - self.info.start)
        return list(map(int, data.view("<i8")))

    def rows(self, start: int, stop: int) -> Rows:
        size = self.info.row_bytes
        data = self.shard.read(self.info.start + start * size, (stop - start) * size)
        return decoded(self.info, data)


def decoded(info: TensorInfo, data: Bytes) -> Rows:
    """Interprets `data` as whole rows of the tensor that `info` describes."""
    encoding, columns = info.encoding, info.shape[-1]
    if not isinstance(encoding, RecordType):
        return data.view(encoding.dtype).reshape((-1, columns) if info.shape[1:] else -1)
    records = data.reshape(len(data) // info.row_bytes, columns // encoding.block, -1)
    if info.type in CODEBOOKS:
        return CODEBOOKS[info.type].widen(records)
    return Records(encoding, records)
