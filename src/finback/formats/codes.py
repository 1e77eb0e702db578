"""Quantised weights in a cache file, from which they read like any others."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from finback.formats.base import Weights, slabs
from finback.formats.cache import CacheFile
from finback.formats.tensor_file import StoredTensor, read_header
from finback.parallel import ordered_map
from finback.quant.encoding import Bytes, Encoding, Rows
from finback.quant.integer import Blocks, Integer


@dataclass(frozen=True)
class StoredCodes:
    """A stored row holds, for each block, its packed codes, an fp16 scale and a zero point."""

    stored: StoredTensor
    shape: tuple[int, ...]
    encoding: Encoding

    def rows(self, start: int, stop: int) -> Blocks:
        data = self.stored.bytes(start, stop).reshape(stop - start, *self.stored.shape[1:])
        codes = self.encoding.unpack(data[..., :-3])
        scales = data[..., -3:-1].view(np.float16)[..., 0].astype(np.float32)
        return Blocks(self.encoding, codes, scales, data[..., -1], self.shape[1])


def with_codes(
    file: CacheFile,
    weights: Weights,
    encodings: Mapping[str, Encoding],
    source: str,
    make: Callable[[], Iterable[Rows]],
    verb: str,
) -> Weights:
    """`weights`, with the file's in place of those named. `make` gives their rows, in order."""
    shapes = {name: _stored_shape(weights[name].shape, e) for name, e in encodings.items()}
    stored = read_header(file.ensure(source, shapes, lambda: map(_stored, make()), verb))[0]
    kept = {
        name: StoredCodes(stored[name], weights[name].shape, e) for name, e in encodings.items()
    }
    return replace(weights, tensors={**weights.tensors, **kept}, fingerprint=source)


def quantized_once(
    file: CacheFile, weights: Weights, wanted: Collection[tuple[str, Encoding]], threads: int
) -> Weights:
    """Keeps the codes of each tensor that is wanted quantised, and in no other encoding."""
    uses = Counter(name for name, _ in wanted)
    integers = [(name, e) for name, e in wanted if isinstance(e, Integer)]
    encodings = dict(sorted((name, e) for name, e in integers if uses[name] == 1))
    if not encodings:
        return weights

    def make() -> Iterable[Rows]:
        jobs = ((n, e, *rows) for n, e in encodings.items() for rows in slabs(weights[n].shape))
        return ordered_map(lambda job: weights.read(*job), jobs, threads)

    return with_codes(file, weights, encodings, weights.fingerprint, make, "Packing")


def _stored_shape(shape: tuple[int, ...], encoding: Encoding) -> tuple[int, int, int]:
    rows, columns = shape
    return rows, -(-columns // encoding.block), encoding.block * encoding.bits // 8 + 3


def _stored(blocks: Rows) -> Bytes:
    assert isinstance(blocks, Blocks)
    scales = blocks.scales.astype(np.float16)[..., None].view(np.uint8)
    codes = blocks.encoding.pack(blocks.codes)
    return np.concatenate([codes, scales, blocks.zeros[..., None]], axis=2)
