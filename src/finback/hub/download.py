"""Downloads a large file from the Hub in parallel, resumably, and verifies its SHA-256.

huggingface_hub neither resumes after a kill nor verifies hashes, with or without Xet. So it is
asked for byte ranges on several connections, and each range is appended to a part file of its own.
"""

import hashlib
import logging
import re
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from finback.errors import FinbackError

log = logging.getLogger(__name__)

T = TypeVar("T")

PART_BYTES = 128 << 20

_CONNECTIONS = 8
_PAUSES = (1, 2, 4, 8)  # seconds before each retry, unless the Hub names a time
_LONGEST_PAUSE = 300  # the Hub counts requests in windows of five minutes
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Part(NamedTuple):
    path: Path
    start: int
    stop: int

    @property
    def received(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


@dataclass(frozen=True)
class Download:
    name: str
    url: str
    blob: Path  # named by its hash
    size: int

    @property
    def partial(self) -> Path:
        """The path of the first part file, to which the later parts are appended."""
        return self.blob.with_name(f"{self.blob.name}.finback.incomplete")

    @property
    def received(self) -> int:
        return sum(part.received for part in self._parts())

    def complete(self, advance: Callable[[int], None]) -> None:
        first, *others = parts = self._parts()
        if others and not self._takes_ranges():
            parts, others = [first._replace(stop=self.size)], []
        self._fetch_all(parts, advance)
        with self.partial.open("ab") as file:
            for part in others:
                with part.path.open("rb") as source:
                    shutil.copyfileobj(source, file, 1 << 20)
                file.flush()
                part.path.unlink()
        for left in self.blob.parent.glob(f"{self.partial.name}.*"):
            left.unlink()
        if not self._intact():
            self.partial.unlink()
            raise FinbackError(f"{self.name} arrived damaged and was discarded. Run this again.")
        self.partial.replace(self.blob)

    def _parts(self) -> list[_Part]:
        """Divides the download into byte ranges, each with its own part file.

        The first range is longer if later parts were already appended to its file.
        """
        first = _Part(self.partial, 0, self.size)
        stop = min(max(1, -(-first.received // PART_BYTES)) * PART_BYTES, self.size)
        return [first._replace(stop=stop)] + [
            _Part(Path(f"{self.partial}.{start}"), start, min(start + PART_BYTES, self.size))
            for start in range(stop, self.size, PART_BYTES)
        ]

    def _fetch_all(self, parts: list[_Part], advance: Callable[[int], None]) -> None:
        given_up = threading.Event()

        def report(count: int) -> None:
            if given_up.is_set():
                raise InterruptedError
            advance(count)

        def pause(seconds: float) -> None:
            if given_up.wait(seconds):
                raise InterruptedError

        pool, fetches = (
            ThreadPoolExecutor(_CONNECTIONS),
            [partial(self._fetch, p, report) for p in parts],
        )
        try:
            for done in as_completed([pool.submit(with_retries, each, pause) for each in fetches]):
                done.result()
        finally:  # after Ctrl-C or a failure, the other connections stop at their next chunk
            given_up.set()
            pool.shutdown(cancel_futures=True)

    def _fetch(self, part: _Part, advance: Callable[[int], None]) -> None:
        from huggingface_hub.file_download import http_get

        size, headers = part.stop - part.start, _headers()
        if size < self.size:
            headers["Range"] = f"bytes={part.start}-{part.stop - 1}"
        with part.path.open("ab") as file:
            if part.received < size:
                http_get(
                    self.url,
                    file,
                    resume_size=part.received,
                    headers=headers,
                    expected_size=size,
                    tqdm_class=reporter(advance),
                )

    def _takes_ranges(self) -> bool:
        """Whether the server honours range requests. Some mirrors always send the whole file."""
        from huggingface_hub import constants
        from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

        headers, seconds = _headers() | {"Range": "bytes=0-0"}, constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self.url, headers=headers, timeout=seconds) as response:
            return response.status_code == 206

    def _intact(self) -> bool:
        if not _SHA256.fullmatch(self.blob.name):
            return self.partial.stat().st_size == self.size
        with self.partial.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.blob.name


def with_retries(request: Callable[[], T], sleep: Callable[[float], None] = time.sleep) -> T:
    """Calls `request`, and again after a pause whenever the Hub is rate-limiting or unavailable."""
    for pause in _PAUSES:
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is None or response.status_code not in (429, 500, 502, 503, 504):
                raise
            seconds = min(_requested_pause(response.headers, pause), _LONGEST_PAUSE)
            log.info("The Hub answered %d. Trying again in %d s.", response.status_code, seconds)
            sleep(seconds)
    return request()


def _requested_pause(headers: Mapping[str, str], default: int) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1  # the header's time is rounded down
    retry_after = headers.get("retry-after", "")
    return int(retry_after) if retry_after.isdecimal() else default


def read_range(url: str, start: int, count: int) -> tuple[bytes, int]:
    """Returns `count` bytes of a remote file from `start`, and the size of the whole file."""
    from huggingface_hub import constants
    from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

    headers = _headers() | {
        "Range": f"bytes={start}-{start + count - 1}",
        "Accept-Encoding": "identity",
    }
    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=seconds, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        is_part, data = response.status_code == 206, bytearray()
        unwanted = 0 if is_part else start  # from a mirror that sends the whole file
        for chunk in response.iter_bytes():
            data += chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))
            if len(data) >= count:
                break
        size = response.headers["Content-Range" if is_part else "Content-Length"]
    return bytes(data[:count]), int(size.rpartition("/")[2])


def _headers() -> dict[str, str]:
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    return build_hf_headers()


def reporter(advance: Callable[[int], None]) -> Any:
    """Returns a silent tqdm class that passes huggingface_hub's byte counts to `advance`."""
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: int = 1) -> None:
            advance(n)

    return Reporter
