"""The few coarse operations that models are made of.

A value is a matrix with one row for each token of the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from finback.quant.encoding import FP32, Encoding

# FP8 is e4m3, clamped and not scaled. Integers have a scale for each head's key or value.
CacheDtype = Literal["fp8", "int8", "int16"]


class Part(NamedTuple):
    """Where one rank's share lies in its tensor."""

    whole: tuple[int, ...]
    axis: int
    start: int


@dataclass(frozen=True)
class Param:
    """A tensor of the checkpoint, and the encoding in which it is to be used."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding = FP32
    part: Part | None = None


@dataclass(frozen=True)
class Value:
    name: str
    width: int


@dataclass(frozen=True)
class Rope:
    """Of n frequencies, the ith turns a head's columns i and i + n. Those from 2n on stay."""

    frequencies: tuple[float, ...]  # radians per position
    gain: float = 1.0  # on the cosines and sines

    @property
    def turns(self) -> bool:
        return any(self.frequencies)

    def switched_off(self) -> "Rope":
        """Every angle is zero, so a runner's usual kernels leave queries and keys as they are."""
        return Rope((0.0,) * len(self.frequencies))


@dataclass(frozen=True)
class Latent:
    """The shapes of multi-head latent attention."""

    rank: int
    nope_dim: int  # of a head's query and key, the part without rope
    rope_dim: int
    value_dim: int
    scale: float
    interleaved: bool  # rope turns the pairs (2i, 2i + 1)


@dataclass(frozen=True)
class Routing:
    """A token takes the `chosen` experts whose sigmoid plus bias is highest, within the
    `kept_groups` whose two best add up to most. Their weights come from the sigmoid alone.
    With `softmax`, that of all experts' scores stands in for the sigmoid."""

    experts: int
    chosen: int
    groups: int
    kept_groups: int
    gain: float
    normalize: bool
    softmax: bool = False


@dataclass(frozen=True)
class Node:
    out: Value
    inputs: tuple[Value, ...]

    @property
    def outputs(self) -> tuple[Value, ...]:
        """A fused node may have several."""
        return (self.out,)

    @property
    def needs_all_rows(self) -> bool:
        """Whether it must also run on rows whose logits are not wanted."""
        return False

    @property
    def params(self) -> list[Param]:
        return [value for value in vars(self).values() if isinstance(value, Param)]

    @property
    def matrices(self) -> list[Param]:
        """Those of its params that a precision is about."""
        return []

    def with_params(self, change: Callable[[Param], Param]) -> Self:
        changed = {key: change(v) for key, v in vars(self).items() if isinstance(v, Param)}
        return replace(self, **changed)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Input(Node):
    """Rows that the caller gives, where a graph is a section of a model."""


@dataclass(frozen=True)
class Embed(Node):
    """The table's rows for the batch's tokens. Part of a table gives zeros for the others."""

    table: Param


@dataclass(frozen=True)
class Norm(Node):
    """RMS norm, over each run of as many columns as the weight has."""

    weight: Param
    epsilon: float


@dataclass(frozen=True)
class Linear(Node):
    weight: Param  # [out, in]
    bias: Param | None
    # An output layer may come twice: a runner scores with `weight`, and its best rows with this.
    finer: Param | None = None
    sensitive: bool = False  # 4 bits would cost it too much quality

    @property
    def matrices(self) -> list[Param]:
        return [self.weight]


@dataclass(frozen=True)
class Concat(Node):
    """Side by side."""


@dataclass(frozen=True)
class Add(Node):
    pass


@dataclass(frozen=True)
class SwiGLU(Node):
    """silu(gate) * up."""


@dataclass(frozen=True)
class Cached(Node):
    """A node that keeps something of every token, in pages."""

    dtype: CacheDtype | None = field(default=None, kw_only=True)  # None is the model's float type

    needs_all_rows = True

    @property
    def cached(self) -> int:
        """Numbers for each token."""
        raise NotImplementedError


@dataclass(frozen=True)
class Attention(Cached):
    """Rope on the queries and keys, then causal attention over this node's cache."""

    head_size: int
    rope: Rope
    window: int = 0  # if not 0, a token sees only so many positions, its own included
    sinks: Param | None = None  # for each head, one more score in its softmax, with no value

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.inputs[1].width // self.head_size

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def cached(self) -> int:
        return 2 * self.inputs[1].width


@dataclass(frozen=True)
class LatentAttention(Cached):
    """Attention whose keys and values, for all heads, are `up` times one normalised latent.

    The inputs are the queries and the latent. Each head of the first, and the second, ends in a
    part that takes rope. Only the latent is cached, after its norm and rope.
    """

    norm: Param
    up: Param  # [head, key | value, rank]
    latent: Latent
    rope: Rope
    epsilon: float
    # Where a checkpoint also has the keys' or the values' part of `up` by itself, its encoding.
    halves: tuple[Encoding | None, Encoding | None] = (None, None)

    @property
    def heads(self) -> int:
        return self.inputs[0].width // (self.latent.nope_dim + self.latent.rope_dim)

    @property
    def cached(self) -> int:
        return self.inputs[1].width

    @property
    def matrices(self) -> list[Param]:
        return [self.up]


class Expert(NamedTuple):
    gate: Param
    up: Param
    down: Param


class Clamp(NamedTuple):
    """In place of SwiGLU: g * sigmoid(slope * g) * (u + 1), where the gate g is at most `limit`
    and the up u is within it on both sides."""

    limit: float
    slope: float


class AllToAll(NamedTuple):
    """The encodings in which rows go to other ranks' experts and come back, if not their own."""

    fp4_dispatch: bool = False
    fp8_combine: bool = False


@dataclass(frozen=True)
class Experts(Node):
    """The weighted outputs of the MLPs that each row of the first input is routed to. A second
    input, such as a shared expert's output, is added to them."""

    router: Param  # always in fp32, since near ties decide
    bias: Param | None
    routing: Routing
    experts: tuple[Expert, ...] = field(repr=False, hash=False)
    # A rank may have only the experts from `first` on. It then gives only their part of the sum,
    # unless it has rows of its own, which it sends to the other ranks' experts.
    first: int = 0
    all_to_all: AllToAll | None = None
    router_bias: Param | None = None  # added to the scores, where `bias` only sways the choice
    biases: tuple[Expert, ...] = field(default=(), repr=False, hash=False)  # of each matrix
    clamp: Clamp | None = None

    @property
    def needs_all_rows(self) -> bool:
        """Other ranks count on this one in an all-to-all, even if it wants no row itself."""
        return self.all_to_all is not None

    @property
    def matrices(self) -> list[Param]:
        return [param for expert in self.experts for param in expert]

    @property
    def params(self) -> list[Param]:
        return [*super().params, *self.matrices, *(bias for own in self.biases for bias in own)]

    def with_params(self, change: Callable[[Param], Param]) -> Self:
        experts, biases = (
            tuple(Expert(*map(change, own)) for own in each) for each in (self.experts, self.biases)
        )
        return replace(super().with_params(change), experts=experts, biases=biases)


@dataclass(frozen=True)
class AllReduce(Node):
    """The sum over all ranks."""


@dataclass(frozen=True)
class AllGather(Node):
    """All ranks' columns, side by side."""
