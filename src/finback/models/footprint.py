"""How much memory a graph takes, and how much context fits beside it."""

from dataclasses import dataclass

from finback.models.graph import Attention, Graph, Linear

_WORKSPACE = 128_000_000  # activations, logits and the conversion's slabs
_LEAST_CONTEXT = 512
_CACHE_SHARE = 0.8  # of what the weights leave


@dataclass(frozen=True)
class Footprint:
    weights: int  # bytes that every step reads; tables that are touched by row stay on disk
    kv_per_token: int
    beside: int = _WORKSPACE  # all else that is held

    def read_per_token(self, depth: int) -> int:
        return self.weights + depth * self.kv_per_token

    def tokens_within(self, memory: int) -> int:
        return int((memory - self.weights - self.beside) * _CACHE_SHARE) // self.kv_per_token

    @property
    def least_memory(self) -> int:
        return self.read_per_token(_LEAST_CONTEXT) + self.beside

    def fits(self, memory: int) -> bool:
        return memory >= self.least_memory


def kv_bytes(graph: Graph) -> int:
    """Bytes per cached number: 16 bits, unless the whole model is in fp32."""
    return 4 if all(node.weight.encoding.bits == 32 for node in graph.of_kind(Linear)) else 2


def footprint(graph: Graph) -> Footprint:
    weights = sum(node.weight.encoding.size(node.weight.shape) for node in graph.of_kind(Linear))
    cached = sum(2 * node.kv_heads * node.head_size for node in graph.of_kind(Attention))
    return Footprint(weights, cached * kv_bytes(graph))
