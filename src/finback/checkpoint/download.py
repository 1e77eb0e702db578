"""A large file from the Hub, fetched so that it resumes after a kill and is checked at the end."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finback.errors import FinbackError

_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Download:
    name: str
    url: str
    blob: Path  # named by its hash
    size: int

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.finback.incomplete")

    @property
    def received(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def complete(self, advance: Callable[[int], None]) -> None:
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        with self.partial.open("ab") as file:
            if self.received < self.size:
                http_get(
                    self.url,
                    file,
                    resume_size=self.received,
                    headers=build_hf_headers(),
                    expected_size=self.size,
                    tqdm_class=reporter(advance),
                )
        if not self._intact():
            self.partial.unlink()
            raise FinbackError(f"{self.name} arrived damaged and was discarded. Run this again.")
        self.partial.replace(self.blob)

    def _intact(self) -> bool:
        if not _SHA256.fullmatch(self.blob.name):
            return self.received == self.size
        with self.partial.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.blob.name


def reporter(advance: Callable[[int], None]) -> Any:
    """A stand-in for the tqdm class, through which the Hub's client reports bytes."""
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: int = 1) -> None:
            advance(n)

    return Reporter
