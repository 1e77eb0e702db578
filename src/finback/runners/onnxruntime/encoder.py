"""Runs an encoder's ONNX graph on the CPU, and pools its hidden states."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from finback.errors import FinbackError
from finback.formats.onnx.graph_file import runtime_path
from finback.options.loading import PoolingKind
from finback.quant.encoding import Floats

_BATCH_TOKENS = 2048  # padding included; attention's memory grows with it


class Encoder:
    def __init__(self, graph: Path, pooling: PoolingKind, threads: int) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise FinbackError("Encoders run in ONNX Runtime: `pip install onnxruntime`.") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Threads that spin between calls would slow the models beside it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                runtime_path(graph), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise FinbackError(f"ONNX Runtime could not load {graph}: {error}") from error
        self._pooling, self._output = pooling, self._session.get_outputs()[0]
        if len(self._output.shape) != 3 or self._output.name == "logits":
            raise FinbackError(f"{graph} gives {self._output.name}, and not hidden states.")

    def embed(self, texts: Sequence[Sequence[int]]) -> list[Floats]:
        """Returns a vector for each tokenized text. Texts of like length share a batch."""
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        vectors: dict[int, Floats] = {}
        while order:
            count = max(1, _BATCH_TOKENS // len(texts[order[0]]))
            batch, order = order[:count], order[count:]
            vectors.update(zip(batch, self._run([texts[index] for index in batch]), strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _run(self, texts: Sequence[Sequence[int]]) -> list[Floats]:
        ids, mask = np.zeros((2, len(texts), len(texts[0])), np.int64)
        for row, text in enumerate(texts):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        wanted = {each.name for each in self._session.get_inputs()}
        [states] = self._session.run(
            [self._output.name], {k: known[k] for k in known.keys() & wanted}
        )
        own = (row[: len(text)].astype(np.float32) for row, text in zip(states, texts, strict=True))
        if self._pooling == "mean":
            return [rows.mean(0) for rows in own]
        return [rows[0 if self._pooling == "cls" else -1] for rows in own]
