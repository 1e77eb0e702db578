"""The `Model` class: a checkpoint with its config and tokenizer, before any weight is loaded."""

import os
from dataclasses import replace

from finback.chat.prompt import PromptBuilder
from finback.errors import InputError
from finback.formats.base import Checkpoint
from finback.generation.requests import RequestBuilder
from finback.loading.corpus import read_windows
from finback.loading.modelfile import modelfile_template
from finback.loading.plan import longest_context
from finback.models.registry import read_config
from finback.options import ModelOptions
from finback.tokenizer.tokenizer import Tokenizer


class Model:
    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        if checkpoint.pooling:
            raise InputError(
                f"{checkpoint.name} is an embedding model, and generates no text. Use it with "
                "`finback serve` or finback.Embedder."
            )
        self.checkpoint, self.options = checkpoint, options
        config = read_config(checkpoint)
        self.context = longest_context(checkpoint, config, options)
        self.config = config.for_context(self.context)
        # If a prompt has more tokens than this, only its end is tokenized.
        self.max_tokenized = max(2 * self.context, 1 << 15)
        files = self.checkpoint.tokenizer
        self.tokenizer = Tokenizer(files)
        self.prompter = PromptBuilder(
            self.tokenizer,
            files.chat_template,
            options.chat_template or modelfile_template(checkpoint, self.tokenizer),
            self.max_tokenized,
            checkpoint.generation.system,
            checkpoint.generation.examples,
        )

    @property
    def vocabulary(self) -> int:
        """The number of tokens that can be sampled.

        The output layer may have more rows than this, as padding.
        """
        return min(self.tokenizer.size, self.config.vocab_size)

    @property
    def end_tokens(self) -> list[int]:
        """The ids of the tokens that end a reply.

        The chat template's end token comes first, since a fine-tune's config often names only its
        base model's EOS.
        """
        named = sorted(self.checkpoint.generation.stop_tokens)
        stops = map(self.tokenizer.marker_ids.get, self.checkpoint.generation.stop)
        ends = (self.prompter.turn_end, self.tokenizer.eos, *named, *stops)
        return list(dict.fromkeys(token for token in ends if token is not None))

    def read_windows(self, file: str | os.PathLike[str], tokens: int) -> list[list[int]]:
        return read_windows(file, self.tokenizer, self.prompter, tokens, self.context)

    def request_builder(self, context: int) -> RequestBuilder:
        generation, rows = self.checkpoint.generation, self.config.vocab_size
        stops = [stop for stop in generation.stop if stop not in self.tokenizer.markers]
        defaults = replace(generation.sampling, stop=stops or None)
        return RequestBuilder(self.prompter, defaults, self.end_tokens, rows, context)
