"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list of the layers that have experts."""

from typing import Literal

from pydantic import Field

from finback.files.documents import Count, Positive
from finback.models.deepseek_v3 import DeepSeekV3


class Glm4MoeLite(DeepSeekV3):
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
