"""What every family gives. Its fields are those of config.json, under the same names."""

from typing import Self

from finback.files.documents import Count, Document
from finback.graph.graph import Graph


class Config(Document):
    """By itself, it stands for an ONNX graph that runs as it is."""

    model_type: str
    vocab_size: Count  # rows of the output layer, which may be more than the tokenizer's tokens
    max_position_embeddings: Count = 32768

    @property
    def context(self) -> int:
        """The most tokens that Finback can run it on."""
        return self.max_position_embeddings

    @property
    def default_context(self) -> int:
        """Less than `context` where a longer one would change its replies to short prompts."""
        return self.context

    def for_context(self, context: int) -> Self:
        """As it is run where a sequence may have so many tokens."""
        return self

    @property
    def mtp_modules(self) -> tuple[str, ...]:
        """The prefixes of the tensors of its multi-token prediction layer, if it has one."""
        return ()

    def graph(self) -> Graph:
        raise NotImplementedError

    def mtp_graph(self) -> Graph:
        """From a position's last hidden state and the next token, the logits of the one after."""
        raise NotImplementedError
