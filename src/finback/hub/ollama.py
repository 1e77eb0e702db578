"""The models in Ollama's store, which is only read."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from finback.errors import InputError
from finback.files.documents import Document
from finback.files.text import read_text
from finback.formats.base import Checkpoint, Selection
from finback.formats.source import NamedFiles
from finback.hub.formats import read_gguf
from finback.options.foreign.llama_cpp import with_own_penalties

log = logging.getLogger(__name__)

_NAME = re.compile(r"((?:\w[\w.-]{0,99}/){0,2}\w[\w.-]{0,99})(?::(\w[\w.-]{0,99}))?")
_DEFAULTS = ("registry.ollama.ai", "library")  # its host and its namespace
_SERVICE = Path("/usr/share/ollama/.ollama/models")
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n"}
_SAMPLING |= {"seed", "num_predict"}

# Finback's short names for Ollama's.
SHORT_NAMES = {
    **{f"deepseek-r1:{size}": f"r1-{size}" for size in ("1.5b", "7b", "14b", "32b", "70b")},
    **dict.fromkeys(("deepseek-r1:8b", "deepseek-r1:latest"), "r1-0528-8b"),
    "deepseek-r1:8b-llama": "r1-8b",
    "deepseek-r1:671b": "r1-0528",
    **dict.fromkeys(("r1-1776:671b", "r1-1776:latest"), "r1-1776"),
    **{f"smollm2:{size}": f"smollm2-{size}" for size in ("135m", "360m")},
    **dict.fromkeys(("deepseek-v3.1:671b", "deepseek-v3.1:latest"), "deepseek-v3.1"),
    **dict.fromkeys(("gpt-oss:20b", "gpt-oss:latest"), "gpt-oss-20b"),
    "gpt-oss:120b": "gpt-oss-120b",
    "glm-4.7-flash:latest": "glm-4.7-flash",
    **dict.fromkeys(("phi4:14b", "phi4:latest"), "phi-4"),
    **dict.fromkeys(("phi4-mini:3.8b", "phi4-mini:latest"), "phi-4-mini"),
    **dict.fromkeys(("phi4-reasoning:14b", "phi4-reasoning:latest"), "phi-4-reasoning"),
    **dict.fromkeys(("phi4-reasoning:14b-plus", "phi4-reasoning:plus"), "phi-4-reasoning-plus"),
    **{f"phi4-mini-reasoning:{tag}": "phi-4-mini-reasoning" for tag in ("3.8b", "latest")},
}


class _Layer(Document):
    mediaType: str
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")


class _Manifest(Document):
    layers: list[_Layer]


class _Example(Document):
    role: Literal["system", "user", "assistant"]
    content: str = ""


class _Parameters(Document, extra="allow"):
    stop: list[str] = Field(default=[])


@dataclass(frozen=True)
class OllamaModel:
    store: Path
    parts: tuple[str, ...]  # host, namespace, model and tag

    @classmethod
    def find(cls, text: str) -> Self | None:
        """Like Ollama, it ignores letter case."""
        if not (match := _NAME.fullmatch(text.lower())):
            return None
        names = match[1].split("/")
        wanted = [*_DEFAULTS[: 3 - len(names)], *names, match[2] or "latest"]
        return next((m for m in cls.all() if [part.lower() for part in m.parts] == wanted), None)

    @classmethod
    def all(cls) -> Iterator[Self]:
        given = os.environ.get("OLLAMA_MODELS")
        for store in (
            [Path(given).expanduser()] if given else [Path.home() / ".ollama/models", _SERVICE]
        ):
            if os.access(store / "manifests", os.R_OK | os.X_OK):
                for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
                    yield cls(store, path.parts[-4:])

    def __str__(self) -> str:
        *names, tag = self.parts
        usual = 2 if tuple(names[:2]) == _DEFAULTS else int(names[0] == _DEFAULTS[0])
        return f"{'/'.join(names[usual:])}:{tag}"

    def blobs(self) -> dict[str, Path]:
        """By their kinds."""
        layers = _Manifest.read(self.store.joinpath("manifests", *self.parts)).layers
        return {
            layer.mediaType.rpartition(".")[2]: self.store
            / "blobs"
            / layer.digest.replace(":", "-")
            for layer in reversed(layers)
        }

    def checkpoint(self) -> Checkpoint:
        blobs = self.blobs()
        if "model" not in blobs or "adapter" in blobs:
            cause = "has a LoRA adapter" if "model" in blobs else "is not kept here as GGUF"
            raise InputError(f"Ollama's {self} {cause}, so Finback cannot run it. Pick another.")
        if not (file := blobs["model"]).is_file():
            raise InputError(f"{file} is missing. Run `ollama pull {self}`.")
        checkpoint = read_gguf(NamedFiles(file.parent, [file.name]), Selection(file.name))
        parameters = _Parameters.read(blobs.get("params"))
        given: dict[str, Any] = parameters.model_extra or {}
        if unused := [
            *(given.keys() - _SAMPLING),
            *(blobs.keys() & {"projector"}),
        ]:
            log.info(
                "Of Ollama's settings for %s, these are not used: %s.",
                self,
                ", ".join(sorted(unused)),
            )
        own = with_own_penalties({name: given[name] for name in given.keys() & _SAMPLING})
        if (most := own.pop("num_predict", -1)) not in (0, -1, -2):  # which all mean no limit
            own["max_tokens"] = most
        if own.get("seed") == -1:
            del own["seed"]
        try:
            sampling = replace(checkpoint.generation.sampling, **own)
        except InputError as error:
            raise InputError(f"{blobs['params']}: {error}") from None
        generation = replace(
            checkpoint.generation,
            sampling=sampling,
            stop=tuple(filter(None, parameters.stop)),
            system=read_text(blobs["system"]) if "system" in blobs else None,
            examples=_examples(blobs["messages"]) if "messages" in blobs else (),
        )
        template = read_text(blobs["template"]) if "template" in blobs else None
        tokenizer = replace(checkpoint.tokenizer, go_template=template)
        return replace(checkpoint, name=str(self), generation=generation, tokenizer=tokenizer)


def _examples(file: Path) -> tuple[tuple[str, str], ...]:
    try:
        turns = TypeAdapter(list[_Example]).validate_json(read_text(file))
    except ValidationError:
        raise InputError(f"{file} is not a list of messages. Create the model again.") from None
    return tuple((turn.role, turn.content) for turn in turns)


def short_name_for(text: str) -> str | None:
    """Of the same model, whatever quantisation the tag names."""
    name = text.lower() if ":" in text else f"{text.lower()}:latest"
    found = [theirs for theirs in SHORT_NAMES if f"{name}-".startswith(f"{theirs}-")]
    return SHORT_NAMES[max(found, key=len)] if found else None
