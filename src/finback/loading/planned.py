"""A plan together with its checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from finback.formats.base import Checkpoint, Weight, Weights
from finback.runners.plan import Plan


@dataclass(frozen=True)
class Planned:
    plan: Plan
    checkpoint: Checkpoint
    draft: "Planned | None" = None
    head_tensors: Mapping[str, Weight] = field(default_factory=dict)

    def stored_weights(self) -> Weights:
        """Opens the weights, downloading them if need be, and checks their names and shapes."""
        plan, checkpoint = self.plan, self.checkpoint
        if plan.graph is None:  # ONNX Runtime reads the weights itself
            return Weights({}, "")
        wanted = plan.whole_graph.shapes
        return checkpoint.opened or checkpoint.weights(wanted, plan.config.mtp_modules)
