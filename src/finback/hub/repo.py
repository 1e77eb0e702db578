"""Lists, downloads and removes Hugging Face Hub repositories, in the standard cache."""

import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from huggingface_hub import constants

from finback import progress
from finback.errors import FinbackError, InputError
from finback.files.storage import require_space
from finback.formats.gguf import shards
from finback.formats.source import Folder, peek_file
from finback.hub.download import PART_BYTES, Download, read_range, reporter, with_retries

_may_download = ContextVar("may_download", default=True)

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?(?::(\w[\w.-]*))?")
_SITE = re.compile(r"\A(https?://)?(hf|huggingface)\.co/")
_SMALL_SUFFIXES = (".json", ".jinja", "tiktoken.model")


@dataclass(frozen=True)
class HubId:
    """A model's name on the Hub: OWNER/REPO, optionally with a subfolder or file and a tag."""

    repo: str
    subfolder: str = ""
    tag: str = ""  # the quantisation of a GGUF file, such as Q4_K_M

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (match := _HUB_ID.fullmatch(bare := _SITE.sub("", text))):
            return None
        within = match[2] if bare == text else re.sub(r"\A/(blob|resolve|tree)/main", "", match[2])
        return cls(match[1], within.lstrip("/"), "" if match[3] == "latest" else match[3] or "")

    def __str__(self) -> str:
        return f"{self.repo}/{self.subfolder}".rstrip("/") + (self.tag and f":{self.tag}")

    @property
    def is_part(self) -> bool:
        return bool(self.subfolder or self.tag)

    @property
    def cache(self) -> Path:
        return Path(constants.HF_HUB_CACHE, "models--" + self.repo.replace("/", "--"))

    def cached(self, revision: str | None) -> Folder | None:
        """Returns the cached snapshot of a revision, if there is one, without asking the Hub."""
        commit = revision or "main"
        if (ref := self.cache / "refs" / commit).is_file():
            commit = ref.read_text(encoding="utf-8").strip()
        snapshot = self.cache / "snapshots" / commit
        return Folder(snapshot, self.repo) if snapshot.is_dir() else None

    def downloaded_bytes(self) -> int:
        return _bytes(self._links() if self.is_part else self._everything())

    def remove_download(self) -> int:
        """Removes this repository, subfolder or tag from the cache. Returns the bytes freed."""
        if not self.is_part:
            return self._remove_repository()
        before, links = _bytes(self._everything()), self._links()
        blobs = {self.cache / "blobs" / link.readlink().name for link in links if link.is_symlink()}
        for link in links:
            link.unlink()
        others = (path for path in self.cache.glob("snapshots/**/*") if path.is_symlink())
        for blob in blobs - {self.cache / "blobs" / other.readlink().name for other in others}:
            blob.unlink(missing_ok=True)
        return before - _bytes(self._everything())

    @property
    def is_downloaded(self) -> bool:
        return bool(self._links()) if self.is_part else self.cache.exists()

    def gguf_files(self) -> Iterator[tuple[Path, str]]:
        """Yields the snapshot folder and name of each cached GGUF shard that this id selects."""
        for root in self.cache.glob("snapshots/*"):
            files = Folder(root).files
            firsts = (
                shards.matching(shards.models_in(files), self.tag) if self.tag else [self.subfolder]
            )
            inside = (first for first in firsts if first.startswith(self.subfolder))
            yield from (
                (root, name)
                for first in inside
                for name in shards.shard_names(first)
                if name in files
            )

    def _everything(self) -> list[Path]:
        return [*self.cache.glob("blobs/*"), *self.cache.glob("snapshots/**/*")]

    def _links(self) -> list[Path]:
        """Lists the cached files of this subfolder, tag or ONNX graph, in every revision."""
        if self.tag or shards.is_named_gguf(self.subfolder):
            return [root / name for root, name in self.gguf_files()]
        ends = ("", "/**/*", *("_data*", ".data*") * self.subfolder.endswith(".onnx"))
        found = (
            path for end in ends for path in self.cache.glob(f"snapshots/*/{self.subfolder}{end}")
        )
        return [path for path in found if not path.is_dir()]

    def _remove_repository(self) -> int:
        from huggingface_hub import scan_cache_dir

        size = self.downloaded_bytes()
        if self.cache.exists():
            # The Hub's client knows which blobs other repositories share.
            scanned = scan_cache_dir(self.cache.parent)
            mine = [repo for repo in scanned.repos if repo.repo_path == self.cache.resolve()]
            commits = [revision.commit_hash for repo in mine for revision in repo.revisions]
            scanned.delete_revisions(*commits).execute()
            shutil.rmtree(self.cache, ignore_errors=True)
        return size


def _bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in {f.resolve() for f in files if f.is_file()})


@contextmanager
def no_downloads() -> Iterator[None]:
    """Within this block, a model that is not on this machine is an error."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


class HubRepo:
    """A Source for one commit of a Hub repository, which downloads files on demand."""

    def __init__(self, model: HubId, revision: str | None) -> None:
        from huggingface_hub import HfApi

        if not _may_download.get():
            raise InputError(f"{model} is not on this machine. `finback models pull` fetches it.")
        self.name, self._model, self._revision = model.repo, model, revision or "main"
        ask, seconds = HfApi().model_info, constants.HF_HUB_ETAG_TIMEOUT
        with self._explained():
            info = with_retries(partial(ask, model.repo, revision=revision, timeout=seconds))
        self._commit = str(info.sha)
        self.files: Collection[str] = {file.rfilename for file in info.siblings or ()}

    def fetch(self, paths: Sequence[str]) -> list[Path]:
        from huggingface_hub import hf_hub_download

        repo, commit, quiet = self._model.repo, self._commit, reporter(lambda _: None)
        with self._explained():
            if large := [path for path in paths if not path.endswith(_SMALL_SUFFIXES)]:
                self._download_blobs(large)
            fetch = partial(hf_hub_download, repo, revision=commit, tqdm_class=quiet)
            found = [with_retries(partial(fetch, path)) for path in paths]
            if large:
                self._remember_commit()
        return [Path(str(path)) for path in found]

    def place(self, name: str) -> Path:
        return self._model.cache / "snapshots" / self._commit / name

    def peek(self, name: str, start: int, count: int) -> tuple[bytes, int]:
        from huggingface_hub import hf_hub_url

        if self.place(name).is_file():
            return peek_file(self.place(name), start, count)
        with self._explained():
            url = hf_hub_url(self._model.repo, name, revision=self._commit)
            return with_retries(partial(read_range, url, start, count))

    def _download_blobs(self, paths: Sequence[str]) -> None:
        """Downloads large files into the cache's blobs, where huggingface_hub then finds them."""
        from filelock import FileLock
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.file_download import are_symlinks_supported

        blobs = self._model.cache / "blobs"
        blobs.mkdir(parents=True, exist_ok=True)
        with FileLock(self._model.cache / "finback.lock"):
            wanted: dict[Path, Download] = {}  # by each file's path in the snapshot
            for path in paths:
                if not (place := self.place(path)).exists():
                    url = hf_hub_url(self._model.repo, path, revision=self._commit)
                    file = with_retries(partial(get_hf_file_metadata, url))
                    blob = blobs / re.sub(r"[^\w-]", "_", str(file.etag))
                    wanted[place] = Download(path, url, blob, file.size or 0)
            missing = {each.blob: each for each in wanted.values() if not each.blob.exists()}
            if missing:
                self._complete(list(missing.values()))
            if not are_symlinks_supported(self._model.cache):  # the client would copy each blob
                for place, each in wanted.items():
                    if each.blob.exists():
                        place.parent.mkdir(parents=True, exist_ok=True)
                        each.blob.replace(place)

    def _complete(self, missing: Sequence[Download]) -> None:
        total, done = sum(m.size for m in missing), sum(m.received for m in missing)
        needed = total - done + min(total, PART_BYTES)  # joining holds one part twice
        require_space(self._model.cache, needed, "Free some space, or move the cache with HF_HOME.")
        with progress.track(f"Downloading {self.name}", total) as advance:
            advance(done)
            for download in missing:
                download.complete(advance)

    def _remember_commit(self) -> None:
        """Points the revision's ref at this commit. Called only once the weights are downloaded."""
        if self._revision != self._commit:
            ref = self._model.cache / "refs" / self._revision
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(self._commit, encoding="utf-8")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except FinbackError:
            raise
        except errors.HFValidationError:
            raise InputError(f"{self.name} is neither a folder nor a valid Hub id.") from None
        except errors.RevisionNotFoundError:
            raise InputError(
                f"{self.name} has no revision {self._revision!r}. Check --revision."
            ) from None
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException) -> FinbackError:
        from huggingface_hub import errors

        if isinstance(error.__cause__, errors.HfHubHTTPError):
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        unknown = isinstance(error, errors.RepositoryNotFoundError) or status == 404
        if unknown and not isinstance(error, errors.GatedRepoError):
            return InputError(
                f"{self.name} is neither a folder here nor a model on the Hub. "
                "Check the name; a private model needs HF_TOKEN."
            )
        if status in (401, 403):
            return FinbackError(
                f"The Hub refused {self.name} (HTTP {status}). If the model is gated, accept its "
                "terms and set HF_TOKEN; otherwise download it elsewhere and pass its folder."
            )
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        return FinbackError(
            f"{self.name} is not fully downloaded, and fetching it failed ({reason}). "
            "Check the connection and run this again; the download will resume."
        )
