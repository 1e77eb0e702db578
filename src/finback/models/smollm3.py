"""SmolLM3: Llama with no RoPE (NoPE) in every fourth layer."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from finback.files.documents import Count
from finback.graph.ops import Rope
from finback.models.llama import Llama
from finback.models.rope import Theta


class SmolLM3(Llama):
    model_types = gguf_architectures = ("smollm3",)
    gguf_keys: ClassVar = Llama.gguf_keys | {"no_rope_layers": "attention.rope_pattern"}

    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    rope_theta: Theta = 2e6
    no_rope_layers: list[Literal[0, 1]] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: int | None = Field(default=None, ge=0)
    layer_types: list[str] = Field(default=[])

    def layer_rope(self, index: int) -> Rope:
        return self.rope if self._has_rope(index) else self.rope.switched_off()

    def layer_window(self, index: int) -> int | None:
        listed = self.layer_types[index : index + 1]
        slides = listed == ["sliding_attention"] if listed else not self._has_rope(index)
        return self.sliding_window if self.use_sliding_window and slides else None

    def _has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return self.no_rope_layers[index] == 1

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError(f"no_rope_layers must cover {self.num_hidden_layers} layers")
        return self
