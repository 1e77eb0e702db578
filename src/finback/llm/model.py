"""A model that is open but not loaded: what running it and building from it both start with."""

import os

from finback import machine
from finback.checkpoint.base import Checkpoint
from finback.checkpoint.locate import open_checkpoint
from finback.errors import InputError
from finback.models.precision import Recipe
from finback.params import ModelOptions
from finback.quant.encoding import Encoding
from finback.text.corpus import read_windows
from finback.text.prompt import Prompter
from finback.text.tokenizer import Tokenizer


class Model:
    def __init__(self, name: str | os.PathLike[str], options: ModelOptions, rank: int = 0) -> None:
        self.name, self.options, self.rank = name, options, rank
        self.recipe: Recipe | None = Recipe.of(options)  # None keeps the weights as they are
        self.checkpoint = open_checkpoint(name, options)
        if onnx := self.checkpoint.onnx:
            own = Recipe(Encoding(onnx.precision))
            if Recipe.chosen(options) in (None, own) and not options.quantizer:
                self.recipe = None
        self.config = self.checkpoint.config
        if self.recipe and self.recipe.quantizer == "gptq":
            _check_calibration(self.checkpoint, self.recipe.encoding)
        usual = min(
            self.checkpoint.generation.max_length or self.config.context, self.config.context
        )
        self.context = options.max_model_len or usual
        if self.context > self.config.context:
            raise InputError(
                f"max_model_len is {self.context}, but the model has only "
                f"{self.config.context} positions."
            )
        self.threads = options.threads or machine.default_threads()
        # Of a prompt with more tokens than this, only the end is tokenized.
        self.most_read = max(2 * self.context, 1 << 15)
        files = self.checkpoint.tokenizer
        self.tokenizer = Tokenizer(files)
        self.prompter = Prompter(
            self.tokenizer, files.chat_template, options.chat_template, self.most_read
        )

    @property
    def vocabulary(self) -> int:
        """How many tokens can be drawn: the output layer may have more rows, as padding."""
        return min(self.tokenizer.size, self.config.vocab_size)

    @property
    def end_tokens(self) -> list[int]:
        """The template's comes first: a fine-tune's configs often name only its base model's."""
        named = sorted(self.checkpoint.generation.stop_tokens)
        ends = (self.prompter.turn_end, self.tokenizer.eos, *named)
        return list(dict.fromkeys(token for token in ends if token is not None))

    def read_windows(self, file: str | os.PathLike[str], tokens: int) -> list[list[int]]:
        return read_windows(file, self.tokenizer, self.prompter, tokens, self.context)


def _check_calibration(checkpoint: Checkpoint, wanted: Encoding) -> None:
    if checkpoint.config.deepseek:
        raise InputError("gptq cannot calibrate routed experts. Use the default quantiser.")
    if (onnx := checkpoint.onnx) and Encoding(onnx.precision).bits <= wanted.bits:
        raise InputError(
            f"{checkpoint.name} is in {onnx.precision} already, so gptq has nothing finer to go "
            "by. Drop its options, or open the model's safetensors."
        )
