"""The `Embedder` class."""

import logging
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tokenizers

from finback.api.presets import preset_for
from finback.engine.request import Request
from finback.engine.status import Dispatcher
from finback.errors import ClosedError, InputError, PromptTooLongError
from finback.generation.inbox import OutputInbox
from finback.loading.embedding import plan_embedder
from finback.loading.hardware import detect
from finback.loading.load import load
from finback.loading.planned import Planned
from finback.loading.prepare import open_for
from finback.options import LoadOptions
from finback.quant.encoding import Floats
from finback.runners.base import Sampling
from finback.tokenizer.tokenizer import Tokenizer, valid_text

if TYPE_CHECKING:
    from finback.runners.onnxruntime.encoder import Encoder

log = logging.getLogger(__name__)

_TOKENIZED_AT_ONCE = 32  # texts; the tokenizer takes some 100 bytes for each token
_LONGEST_TOKEN = 64  # characters; bounds how much of a long text is tokenized


class Embedder:
    """An open embedding model. `model` and `options` are as for `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        preset = preset_for(model)
        chosen = preset.load_options(LoadOptions(**options))
        hardware = detect(chosen)
        self._adopt(plan_embedder(open_for(preset.model, chosen, hardware), chosen, hardware))
        self.load()

    @classmethod
    def from_plan(cls, planned: Planned) -> Self:
        """Returns an Embedder that is not loaded yet, for a model that the caller has planned."""
        embedder = cls.__new__(cls)
        embedder._adopt(planned)
        return embedder

    def _adopt(self, planned: Planned) -> None:
        self.planned, plan = planned, planned.plan
        assert planned.checkpoint.pooling
        self.plan, self._pooling = plan.fitting(), planned.checkpoint.pooling
        self.context, self.dimensions = plan.context, plan.vocabulary
        self._checked_tokenizer = Tokenizer(planned.checkpoint.tokenizer)
        # A copy that adds special tokens and truncates, as the model was trained to expect.
        self._tokenizer = tokenizers.Tokenizer.from_str(planned.checkpoint.tokenizer.definition())
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self.context - sum(map(len, self._pooling.wrapping)))
        self._encoder: Encoder | None = None
        self._engine: Dispatcher | None = None

    def load(self) -> Dispatcher | None:
        """Loads the weights, and returns the engine if the model runs on one."""
        pooling = self._pooling
        if pooling.encoder and pooling.kind:
            from finback.runners.onnxruntime.encoder import Encoder

            self._encoder = Encoder(pooling.encoder, pooling.kind, self.plan.threads)
        else:
            self._engine, _ = load(self.planned, self._checked_tokenizer)
            weakref.finalize(self, self._engine.close)
        return self._engine

    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = True
    ) -> Floats:
        """Returns a unit vector for each text, as [texts, dimensions].

        A text beyond the context is cut at its end, or refused if `truncate` is false.
        """
        return self.embed_tokens(self.tokenize(texts, truncate=truncate), dimensions)

    def tokenize(self, texts: str | Iterable[str], *, truncate: bool) -> list[list[int]]:
        given = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("An embedding is made of text. Give a string, or a list of them.")
        limit, (before, after) = self.context * _LONGEST_TOKEN, self._pooling.wrapping
        tokens, cut = [], []
        for start in range(0, len(given), _TOKENIZED_AT_ONCE):
            part = [valid_text(text[:limit]) for text in given[start : start + _TOKENIZED_AT_ONCE]]
            for index, encoded in enumerate(self._tokenizer.encode_batch(part), start):
                tokens.append([*before, *encoded.ids, *after])
                if encoded.overflowing or len(given[index]) > limit:
                    cut.append(index)
        if cut and not truncate:
            raise PromptTooLongError(
                f"Text {cut[0]} is longer than the model's context of {self.context} tokens. "
                "Split it, or let it be truncated."
            )
        if cut:
            log.warning("%d texts were cut to the context of %d tokens.", len(cut), self.context)
        if not all(tokens):
            raise InputError(f"Text {tokens.index([])} is empty, and has no embedding.")
        return tokens

    def embed_tokens(self, texts: Sequence[Sequence[int]], dimensions: int | None) -> Floats:
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            message = f"dimensions must be from 1 to {self.dimensions}, not {dimensions}."
            raise InputError(message, "dimensions")
        encoder = self._encoder
        rows = encoder.embed(texts) if encoder else self._last_states(texts)
        vectors = np.array([row[: self.dimensions] for row in rows], np.float32)
        vectors = vectors.reshape(len(texts), self.dimensions)[:, :dimensions]
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)

    def close(self) -> None:
        engine, self._engine, self._encoder = self._engine, None, None
        if engine:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _last_states(self, texts: Sequence[Sequence[int]]) -> list[Floats]:
        """Runs tokenized texts through the engine, and returns each one's last hidden state.

        The model's output layer is the identity, so the engine reports these states as logits.
        """
        if not (engine := self._engine):
            raise ClosedError
        requests = [Request(text, Sampling(), max_tokens=1) for text in texts]
        for request in requests:
            request.keep_logits = True
        inboxes = list(map(OutputInbox, requests))
        engine.submit(requests)
        try:
            return [np.asarray(inbox.get_output().logits) for inbox in inboxes]
        finally:
            for request in requests:
                engine.cancel(request)
