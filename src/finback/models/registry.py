"""The families, by their model_type."""

from collections.abc import Mapping
from typing import Any

from finback.errors import InputError
from finback.files.documents import Document
from finback.formats.base import Checkpoint
from finback.models import (
    deepseek_v3,
    glm4_moe_lite,
    gpt_oss,
    llama,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from finback.models.base import Config

FAMILIES: dict[str, type[Config]] = {
    "llama": llama.Llama,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
    "smollm3": smollm3.SmolLM3,
    "deepseek_v3": deepseek_v3.DeepSeekV3,
    "kimi_k2": deepseek_v3.DeepSeekV3,
    "glm4_moe_lite": glm4_moe_lite.Glm4MoeLite,
    "phi3": phi3.Phi3,
    "gpt_oss": gpt_oss.GptOss,
}


class _Named(Document):
    model_type: str


def read_config(checkpoint: Checkpoint) -> Config:
    if checkpoint.obstacle:
        return Config.parse(checkpoint.config, checkpoint.config_origin)
    return parse_config(checkpoint.config, checkpoint.config_origin)


def parse_config(config: Mapping[str, Any], origin: str) -> Config:
    if (name := _Named.parse(config, origin).model_type) not in FAMILIES:
        raise InputError(
            f"{origin}: model_type is {name!r}, but this version runs only {', '.join(FAMILIES)} "
            "models. `finback models list` shows some."
        )
    return FAMILIES[name].parse(config, origin)
