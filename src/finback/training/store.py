"""Keeps the state of a training run in a folder, so that an interrupted run can resume."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from finback.errors import InputError
from finback.files.documents import Document
from finback.files.storage import write_whole
from finback.quant.encoding import Floats
from finback.training.recording import Recording

_VERSION = 1


class _Progress(Document):
    version: int = _VERSION
    identity: str  # of the model and the prompts
    recorded_seconds: float = 0.0


class Store:
    """Saves a training run's recorded replies and its unfinished head in a folder.

    Each reply has a file, and so does the head. If `folder` is None, nothing is written.
    """

    def __init__(self, folder: Path | None, identity: str) -> None:
        self._folder, self._progress = folder, _Progress(identity=identity)
        if folder is None:
            return
        if (path := folder / "progress.json").exists():
            self._progress = _Progress.read(path)
        elif any(not each.name.startswith(".") for each in folder.iterdir()):
            raise InputError(f"{folder} holds other files. Give --work-dir an empty folder.")
        if (self._progress.version, self._progress.identity) != (_VERSION, identity):
            raise InputError(
                f"{folder} holds a run with another model or other prompts. Delete it, or give "
                "--work-dir another folder."
            )
        self._write("progress.json", self._progress.model_dump_json().encode())

    @property
    def recorded_seconds(self) -> float:
        return self._progress.recorded_seconds

    @property
    def free_bytes(self) -> float:
        return shutil.disk_usage(self._folder).free if self._folder else np.inf

    def recordings(self) -> list[Recording]:
        return saved_recordings(self._folder) if self._folder else []

    def add(self, recording: Recording, recorded_seconds: float) -> None:
        tensors: dict[str, Any] = {"tokens": recording.tokens, "states": recording.states}
        self.forget_head()  # its vocabulary and scales came from fewer replies
        self._write(f"reply-{recording.index}.safetensors", save(tensors))
        self._progress = self._progress.model_copy(update={"recorded_seconds": recorded_seconds})
        self._write("progress.json", self._progress.model_dump_json().encode())

    def head(self) -> tuple[dict[str, Floats], float] | None:
        """Returns the weights of an unfinished head, and the share of its fitting that is done."""
        if not (self._folder and (path := self._folder / "head.safetensors").exists()):
            return None
        weights = _load(path)
        done = float(weights.pop("done")[0])
        return weights, done

    def keep_head(self, weights: dict[str, Floats], done: float) -> None:
        self._write("head.safetensors", save(weights | {"done": np.array([done], np.float32)}))

    def forget_head(self) -> None:
        if self._folder:
            (self._folder / "head.safetensors").unlink(missing_ok=True)

    def _write(self, name: str, data: bytes) -> None:
        if self._folder:
            with write_whole(self._folder / name) as file:
                file.write(data)


def saved_recordings(folder: Path) -> list[Recording]:
    paths = sorted(folder.glob("reply-*.safetensors"))
    return [Recording(int(path.stem.removeprefix("reply-")), **_load(path)) for path in paths]


def _load(path: Path) -> dict[str, Any]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and run this again.") from None
