"""Plans for the torch runner without importing PyTorch, and loads it."""

from dataclasses import replace

from finback.formats.base import Checkpoint, Weights
from finback.graph.footprint import Footprint, held_whole
from finback.graph.graph import Graph
from finback.graph.passes import precision
from finback.graph.passes.precision import Recipe
from finback.quant.encoding import FP32
from finback.quant.small_floats import Mxfp4, SmallFloat
from finback.runners.backend import GraphBackend, Loaded
from finback.runners.plan import Hardware, Plan
from finback.runners.torch.activations import activations

_FEWEST_ROWS = 512


class TorchBackend(GraphBackend):
    devices = ("auto", "cpu", "cuda", "rocm")
    drives_gpu = True
    default_method = "none"  # steps that verify drafts do not overlap

    def default_recipe(self, checkpoint: Checkpoint, hardware: Hardware) -> Recipe:
        has_small_floats = checkpoint.encoding_of and not checkpoint.precision
        return Recipe(checkpoint.floats) if hardware.gpu or has_small_floats else Recipe.usual()

    def sized(self, plan: Plan, checkpoint: Checkpoint) -> Plan:
        """Fills in a plan's device, precision, graphs and sizes.

        If the model fits its GPU only with smaller batches, the default batch size is lowered.
        """
        plan = replace(plan, gpu=plan.hardware.gpu)
        usual = super().sized(plan, checkpoint)
        if usual.size.fits(usual.memory) or not plan.gpu or plan.options.max_num_batched_tokens:
            return usual
        options = replace(plan.options, max_num_batched_tokens=_FEWEST_ROWS)
        tight = super().sized(replace(plan, options=options), checkpoint)
        return tight if tight.size.fits(tight.memory) else usual

    def device(self, plan: Plan) -> str:
        return plan.gpu.name if plan.gpu else "torch on cpu"

    def footprint(self, graph: Graph, plan: Plan) -> Footprint:
        return held_whole(graph, plan.max_rows)

    def kept_encodings(self, recipe: Recipe) -> type[SmallFloat]:
        return Mxfp4 if recipe.encoding.quantized else SmallFloat

    def adapted(self, graph: Graph, plan: Plan) -> Graph:
        graph = precision.with_one_output_layer(graph)
        floats = activations(plan, graph) if plan.gpu else FP32
        return precision.with_float_latents(graph, floats)

    def advice(self, plan: Plan, checkpoint: Checkpoint) -> str:
        advice = super().advice(plan, checkpoint)
        if plan.gpu and plan.size.fits(plan.gpu.free_memory):
            return f"{advice} A higher --gpu-memory-utilization would hold it as it is."
        more = " -e cpu runs it on the CPU, and more devices (-tp) share it."
        return advice + more if plan.gpu else advice

    def load(self, plan: Plan, checkpoint: Checkpoint, weights: Weights, rank: int) -> Loaded:
        from finback.runners.torch.startup import load

        return load(plan, weights, rank)


BACKEND = TorchBackend()
