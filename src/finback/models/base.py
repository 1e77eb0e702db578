"""The interface of a model family. A family is a subclass of Config, in a file of this package."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from finback.files.documents import Count, Document
from finback.formats.base import TokenizerFiles, Weight
from finback.formats.gguf.container import Header
from finback.formats.gguf.model import GgufModel
from finback.formats.gguf.vocabulary import read_tokenizer
from finback.graph.graph import Graph


class Config(Document):
    """A model's config.json, with the methods that build its graph and adapt its weights.

    The base class itself describes an ONNX graph that only ONNX Runtime can run.
    """

    # The values of model_type, and of GGUF's general.architecture, that select this family.
    model_types: ClassVar[tuple[str, ...]] = ()
    gguf_architectures: ClassVar[tuple[str, ...]] = ()

    model_type: str
    vocab_size: Count  # rows of the output layer, which may be padded beyond the tokenizer's size
    max_position_embeddings: Count = 32768
    is_embedder: bool = False  # Finback's own: the graph gives hidden states in place of logits

    @property
    def context(self) -> int:
        """The longest context, in tokens, that the model supports."""
        return self.max_position_embeddings

    @property
    def default_context(self) -> int:
        """The default context length, in tokens.

        It is the longest context that leaves replies to short prompts unchanged (see LongRoPE).
        """
        return self.context

    def for_context(self, context: int) -> Self:
        """Returns the config to run with when sequences may reach `context` tokens."""
        return self

    @property
    def mtp_modules(self) -> tuple[str, ...]:
        """The name prefixes of the multi-token prediction (MTP) layer's tensors, if it has one."""
        return ()

    def graph(self) -> Graph:
        raise NotImplementedError

    def mtp_graph(self) -> Graph:
        """Builds the MTP layer as a draft head, as `finback.models.heads.base.Head` describes."""
        raise NotImplementedError

    def sanitize(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Turns the tensors of a safetensors checkpoint into the weights that the graph names.

        This is the place to rename, split, unstack or drop tensors, with formats/views.py. A LoRA
        adapter's updates also pass through it, so any tensor may be absent.
        """
        return dict(weights)

    def quantized_name(self, weight: str) -> str | None:
        """Returns the name by which a quantization_config refers to one of the graph's weights.

        None means that quantised checkpoints keep the weight in floats without listing it.
        """
        return weight

    @classmethod
    def config_from_gguf(cls, file: GgufModel) -> dict[str, Any]:
        """Translates a GGUF file's keys into the fields of config.json, except model_type."""
        raise NotImplementedError

    def weights_from_gguf(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """Turns the tensors of a GGUF file into the weights that the graph names.

        This is the GGUF counterpart of `sanitize`.
        """
        raise NotImplementedError

    @classmethod
    def tokenizer_from_gguf(cls, header: Header) -> TokenizerFiles:
        """Reads a GGUF file's vocabulary. A family overrides this to add what its files omit."""
        return read_tokenizer(header)
