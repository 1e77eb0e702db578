"""Caches quantised integer weights on disk, so that a slow quantiser runs only once."""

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
    """A cached matrix. Each block is stored as its packed codes, an fp16 scale and a zero point."""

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
    """Returns `weights` with the tensors named in `encodings` read from the cache file instead.

    If the file must be written first, `make` yields those tensors' quantised rows in order.
    """
    shapes = {name: _stored_shape(weights[name].shape, e) for name, e in encodings.items()}
    stored = read_header(file.ensure(source, shapes, lambda: map(_stored, make()), verb))[0]
    kept = {
        name: StoredCodes(stored[name], weights[name].shape, e) for name, e in encodings.items()
    }
    return replace(weights, tensors={**weights.tensors, **kept}, fingerprint=source)


def quantized_once(
    file: CacheFile, weights: Weights, wanted: Collection[tuple[str, Encoding]], threads: int
) -> Weights:
    """Returns `weights` with its integer-quantised tensors read from a cache file on disk.

    A tensor is cached only if `wanted` lists it exactly once, with an integer encoding.
    """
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
