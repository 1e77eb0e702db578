"""onnxruntime_genai's Tokenizer and TokenizerStream."""

import json
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from finback.chat.template import JinjaTemplate
from finback.errors import InputError
from finback.genai.model import Model, runtime_errors
from finback.tokenizer.decoder import Decoder
from finback.tokenizer.tokenizer import valid_text


class TokenizerStream:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def decode(self, token: int) -> str:
        return self._decoder.feed(int(token))


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self._inner, self._template = model.llm.tokenizer, model.llm.prompter.source
        self._options = {"add_special_tokens": False, "skip_special_tokens": True}
        self.bos_token_id = model.settings.bos or 0
        self.eos_token_ids = np.array(model.settings.eos, np.int32)
        self.pad_token_id = model.settings.pad

    @runtime_errors()
    def update_options(self, **options: object) -> None:
        for key, value in options.items():
            if key not in self._options:
                raise InputError(
                    f"A tokenizer has no option {key}. It has {' and '.join(self._options)}."
                )
            self._options[key] = str(value).lower() in ("true", "1")

    @runtime_errors()
    def encode(self, text: str) -> NDArray[np.int32]:
        encode = (
            self._inner.encode_prompt if self._options["add_special_tokens"] else self._inner.encode
        )
        return np.array(encode(valid_text(text)), np.int32)

    def encode_batch(self, texts: Sequence[str]) -> NDArray[np.int32]:
        rows = [self.encode(text) for text in texts]
        batch = np.full((len(rows), max(map(len, rows), default=0)), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return batch

    def decode(self, tokens: Iterable[int]) -> str:
        return self._inner.decode([int(token) for token in tokens if token not in self._hidden()])

    def decode_batch(self, rows: Iterable[Iterable[int]]) -> list[str]:
        return [self.decode(row) for row in rows]

    @runtime_errors()
    def to_token_id(self, text: str) -> int:
        if len(tokens := self._inner.encode(valid_text(text))) != 1:
            raise InputError(f"{text!r} is not one token.")
        return tokens[0]

    def create_stream(self) -> TokenizerStream:
        return TokenizerStream(self._inner.decoder(hidden=self._hidden()))

    @runtime_errors()
    def apply_chat_template(
        self,
        messages: str,
        *,
        template_str: str | None = None,
        tools: str | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders the chat template. `messages` and `tools` are JSON text."""
        if not (source := template_str or self._template):
            raise InputError("The model has no chat template. Give one as template_str.")
        return JinjaTemplate(source, self._inner).run(
            messages=json.loads(messages),
            tools=json.loads(tools) if tools else None,
            add_generation_prompt=add_generation_prompt,
        )

    def _hidden(self) -> Collection[int]:
        return self._inner.special if self._options["skip_special_tokens"] else ()
