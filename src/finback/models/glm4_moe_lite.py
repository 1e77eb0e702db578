"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list of which layers are MoE layers."""

from typing import Any, Literal

from pydantic import Field

from finback.files.documents import Count, Positive
from finback.formats.gguf.model import GgufModel
from finback.models.deepseek_v3 import DeepSeekV3


class Glm4MoeLite(DeepSeekV3):
    model_types = ("glm4_moe_lite",)
    gguf_architectures = ("deepseek2", "glm4moelite")  # llama.cpp's name, and Ollama's

    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.8
    first_k_dense_replace: int = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] = Field(default=[])

    def has_experts(self, index: int) -> bool:
        listed = self.mlp_layer_types[index : index + 1]
        return listed == ["sparse"] if listed else super().has_experts(index)

    @classmethod
    def config_from_gguf(cls, file: GgufModel) -> dict[str, Any]:
        # Ollama's keys are the reverse of llama.cpp's: the plain ones hold the sizes of a head.
        key, value = (file.keys.get(f"attention.{part}_length", int) for part in ("key", "value"))
        nope_dim = key - file.keys.get("rope.dimension_count", int)
        return super().config_from_gguf(file) | {"qk_nope_head_dim": nope_dim, "v_head_dim": value}
