"""Provides the tokens for random prompts, from the model's tokenizer or from the server."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from finback.bench import SAMPLE
from finback.bench.endpoint import Endpoint, RequestError
from finback.chat.prompt import PromptBuilder
from finback.errors import FinbackError, InputError
from finback.files.text import read_text
from finback.formats.base import TokenizerFiles
from finback.formats.gguf.shards import is_named_gguf
from finback.formats.sidecars import read_tokenizer_files, tokenizer_file
from finback.formats.source import Folder, Source, Subfolder
from finback.hub.locate import open_checkpoint, resolve
from finback.hub.ollama import OllamaModel
from finback.hub.repo import HubRepo
from finback.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Vocabulary(Protocol):
    name: str
    ids: Sequence[int]  # the tokens that a prompt may use

    async def encode(self, text: str) -> list[int]: ...

    async def decode(self, tokens: list[int]) -> str: ...

    def as_chat(self, text: str) -> str: ...


class LocalVocabulary:
    def __init__(self, name: str) -> None:
        self.name, self._files = name, _tokenizer_files(name)
        self._tokenizer = tokenizer = Tokenizer(self._files)
        markers = {token for text in tokenizer.markers for token in tokenizer.encode(text)}
        self.ids: Sequence[int] = [i for i in range(tokenizer.size) if i not in markers]
        self._prompter: PromptBuilder | None = None

    async def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    async def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def as_chat(self, text: str) -> str:
        if self._files.chat_template is None:
            raise InputError(f"{self.name} has no chat template. Drop --use-chat-template.")
        self._prompter = self._prompter or PromptBuilder(self._tokenizer, self._files.chat_template)
        return self._tokenizer.decode(self._prompter.prompt(text).tokens)


class ServerVocabulary:
    """A vocabulary read through /tokenize and /detokenize, whose ids come from a sample text."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self.name, self._endpoint, self._model = endpoint.root, endpoint, model
        self.ids: Sequence[int] = ()

    async def explore(self) -> None:
        self.ids = range(max(await self.encode(read_text(SAMPLE)), default=0) + 1)

    async def encode(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return list(await self._field("/tokenize", body, "tokens", list))

    async def decode(self, tokens: list[int]) -> str:
        return str(await self._field("/detokenize", {"tokens": tokens}, "prompt", str))

    def as_chat(self, text: str) -> str:
        raise InputError("--use-chat-template needs the model's own files. Give --tokenizer.")

    async def _field(self, route: str, body: dict[str, Any], key: str, kind: type) -> Any:
        reply = await self._endpoint.ask(route, {"model": self._model, **body})
        if not isinstance(reply.get(key), kind) or (body.get("prompt") and not reply[key]):
            raise RequestError(f"{route} gave no {key}.", status=404)
        return reply[key]


async def find_vocabulary(
    tokenizer: str | None, model: str, endpoint: Endpoint, served: str
) -> Vocabulary:
    try:
        return LocalVocabulary(tokenizer or model)
    except FinbackError as error:
        if tokenizer:
            raise
        log.debug("%s", error)
    vocabulary = ServerVocabulary(endpoint, served)
    try:
        await vocabulary.explore()
    except RequestError as error:
        if error.status not in (400, 404, 405, 422):
            raise endpoint.explain(error) from None
        raise InputError(
            f"No tokenizer was found for {model}, and the server lends none ({error}) "
            "Give --tokenizer a folder or a Hub id."
        ) from None
    log.info("No tokenizer was found for %s, so the server's makes the prompts.", model)
    return vocabulary


def _tokenizer_files(name: str) -> TokenizerFiles:
    """Reads only a model's tokenizer files, since the server may run what Finback cannot."""
    place = resolve(name)
    source: Source
    if isinstance(place, OllamaModel) or (isinstance(place, Path) and is_named_gguf(place.name)):
        return open_checkpoint(name).tokenizer
    if isinstance(place, Path):
        source = Folder(place if place.is_dir() else place.parent)
    else:
        within, cached = PurePosixPath(place.subfolder), place.cached(None)
        if cached and tokenizer_file(here := Subfolder(cached, within)) in here.files:
            source = here
        else:
            source = Subfolder(HubRepo(place, None), within)
    if tokenizer_file(source) not in source.files:
        raise InputError(f"{source.name} has no tokenizer.json. Give --tokenizer one that does.")
    return read_tokenizer_files(source)
