"""The C++ core; see native/bindings.cpp."""

import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]
_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]

BLOCK: int
PANEL: int
BLOCK_BYTES: int
NOT_FINITE: int
NOTHING_ALLOWED: int

class Format(enum.Enum):
    fp32 = 0
    fp16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4
    int8_zeros = 5
    int4_zeros = 6
    mxfp4 = 7

class Matrix:
    def __init__(self, tiles: _Bytes, format: Format, parts: int) -> None: ...

class Table:
    def __init__(self, rows: _Bytes, format: Format) -> None: ...

class Activation:
    def __init__(self, width: int, values: _Floats | None, blocks: _Bytes | None) -> None: ...

class SplitNorm:
    def __init__(
        self, weight: _Floats, size: int, epsilon: float, out: Activation, lengths: Activation
    ) -> None: ...

class Projection:
    def __init__(
        self,
        weight: Matrix,
        bias: _Floats | None,
        residual: Activation | None,
        out: Activation,
        begins: SplitNorm | None,
    ) -> None: ...

class Pool:
    def __init__(self, threads: int) -> None: ...
    @property
    def sleeping(self) -> int: ...

class Plan:
    def __init__(self, pool: Pool, isa: str, max_rows: int, /) -> None: ...
    def embed(self, table: Table, out: Activation, /) -> None: ...
    def angles(self, frequencies: _Floats, gain: float, out: Activation, /) -> None: ...
    def norm(
        self, x: Activation, weight: _Floats, groups: int, epsilon: float, out: Activation, /
    ) -> None: ...
    def concat(
        self, a: Activation, a_width: int, b: Activation, b_width: int, out: Activation, /
    ) -> None: ...
    def products(
        self,
        x: Activation,
        ends: SplitNorm | None,
        projections: Sequence[Projection],
        gate: Projection | None,
    ) -> None: ...
    def attention(
        self,
        pages: NDArray[Any],
        heads: int,
        kv_heads: int,
        head_size: int,
        q: Activation,
        k: Activation,
        v: Activation,
        angles: Activation,
        scale: float,
        out: Activation,
        /,
    ) -> None: ...
    def latent_attention(
        self,
        pages: NDArray[Any],
        heads: int,
        query_size: int,
        rotary: int,
        interleaved: bool,
        q: Activation,
        absorbed: Activation,
        latent: Activation,
        norm: _Floats,
        epsilon: float,
        angles: Activation,
        scale: float,
        out: Activation,
        /,
    ) -> None: ...
    def per_head(
        self,
        x: Activation,
        stride: int,
        depth: int,
        weight: Matrix,
        heads: int,
        size: int,
        out: Activation,
        /,
    ) -> None: ...
    def experts(
        self,
        x: Activation,
        scores: Activation,
        bias: _Floats,
        groups: int,
        kept_groups: int,
        chosen: int,
        gain: float,
        normalize: bool,
        experts: Sequence[tuple[Matrix, Matrix, Matrix]],
        residual: Activation,
        out: Activation,
        /,
    ) -> None: ...
    def narrow(self, copies: Sequence[tuple[Activation, Activation]], /) -> None: ...
    def run(
        self,
        tokens: _Ints,
        positions: _Ints,
        row_starts: _Ints,
        pages: _Ints,
        page_starts: _Ints,
        wanted: _Ints,
        /,
    ) -> None: ...

class Settings:
    def __init__(
        self,
        temperature: float,
        top_p: float,
        min_p: float,
        top_k: int,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        bias: Sequence[tuple[int, float]],
        seed: int,
        logprobs: int,
        logprobs_after_penalties: bool,
    ) -> None: ...

class Sampler:
    def __init__(
        self,
        pool: Pool,
        isa: str,
        logits: Activation,
        vocabulary: int,
        refinement: tuple[Table, Activation] | None,
    ) -> None: ...
    def sample(
        self, draws: Sequence[tuple[Settings, int, _Ints, int, _Ints, _Ints]], /
    ) -> list[tuple[int, float, list[tuple[int, float]]]]: ...

def instruction_sets() -> list[str]: ...
def stream(pool: Pool, isa: str, rows: _Floats, /) -> list[float]: ...
def search_scales(
    isa: str,
    weights: _Floats,
    importance: _Floats,
    bits: int,
    symmetric: bool,
    codes: _Bytes,
    scales: _Floats,
    zeros: _Bytes,
    /,
) -> None: ...
