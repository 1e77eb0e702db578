"""What every kind of draft head has in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from finback.formats.base import Weight
from finback.graph.builder import Builder
from finback.graph.graph import FINAL, Graph
from finback.graph.ops import Cached, Value
from finback.models.base import Config

PREFIX = "head."  # of the weights and values of a head that is not part of its model's checkpoint


@dataclass(frozen=True)
class Head:
    """A draft head, which predicts token n + 2 from token n + 1 and the hidden state at n.

    For the first draft that state is the model's, and for later ones it is the head's own
    "logit_states" output. The graph's inputs are the model's taps and then its own states, and
    those that a row does not use are zeros.
    """

    graph: Graph
    taps: tuple[int, ...]  # as `Graph.with_states` takes them
    # The token of each row of its output layer, unless it scores the model's whole vocabulary.
    tokens: tuple[int, ...] = field(default=(), repr=False)
    # The share of the sampler's noise that a chain of drafts uses. A weak head does best with less.
    noise: float = 1.0
    fingerprint: str | None = None  # of its own file; None for a checkpoint's MTP layer

    @property
    def has_cache(self) -> bool:
        """Whether the head has a KV cache, and so must see every token."""
        return any(self.graph.of_kind(Cached))


@dataclass(frozen=True)
class OpenHead:
    head: Head
    tensors: Mapping[str, Weight] = field(default_factory=dict)  # those that the model lacks


def mtp_head(config: Config) -> Head:
    return Head(config.mtp_graph(), (FINAL,))


def tap_inputs(g: Builder, count: int, width: int) -> list[Value]:
    return [g.input(f"{PREFIX}tap.{index}", width) for index in range(count)]


def side_by_side(g: Builder, name: str, values: Sequence[Value]) -> Value:
    joined, *others = values
    for index, value in enumerate(others):
        joined = g.concat(f"{name}.{index}", joined, value)
    return joined
