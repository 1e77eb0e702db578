"""Workers on this machine: child processes, called through their standard input and output.

A child ends as soon as its input does, so none outlives this process, however that ends.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from finback.cluster.host import Host, RankInfo, Worker, settle

_HEARTBEAT_SECONDS = 1
_SILENT_SECONDS = 8
_LOOPBACK = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


class ThisMachine:
    def __init__(self) -> None:
        self._folders: dict[int, tempfile.TemporaryDirectory[str]] = {}

    def launch(self, replica: int, ranks: int) -> list[tuple[Worker, RankInfo]]:
        """Starts a replica's ranks. They rendezvous through a file, and then use only loopback."""
        folder = self._folders[replica] = tempfile.TemporaryDirectory(prefix="finback-")
        rendezvous = f"file://{Path(folder.name, 'ranks').as_posix()}"
        places = (
            RankInfo(rank, rendezvous, _LOOPBACK, replica * ranks + rank) for rank in range(ranks)
        )
        return [(_Child(shows_progress=place.gpu == 0), place) for place in places]

    def release(self, replica: int) -> None:
        self._folders.pop(replica).cleanup()

    def close(self) -> None:
        pass


class _Child:
    def __init__(self, *, shows_progress: bool) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | ({} if shows_progress else {"TERM": "dumb"}),
        )
        self._calls: deque[Future[Any]] = deque()
        self._lock = threading.Lock()
        # None until it has loaded, as loading may stall heartbeats.
        self._heard: float | None = None
        threading.Thread(target=self._listen, args=[self._process.stdout], daemon=True).start()

    def call(self, message: bytes) -> Future[Any]:
        future: Future[Any] = Future()
        assert self._process.stdin
        with self._lock, suppress(OSError, ValueError):  # `fault` will say that it has gone
            self._calls.append(future)
            _send(message, self._process.stdin)
        return future

    def fault(self) -> str | None:
        if (status := self._process.poll()) is not None:
            return (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
        if self._heard and time.monotonic() - self._heard > _SILENT_SECONDS:
            return f"has sent no heartbeat for {_SILENT_SECONDS} seconds"
        return None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                outcome = pickle.load(pipe)
                if outcome or self._heard:
                    self._heard = time.monotonic()
                if outcome:
                    settle(self._calls.popleft(), *outcome)


def _send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve() -> None:
    # The parent handles signals sent to the whole process group, since it drains requests first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    answers, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # what a library prints must not mix with the answers
    calls: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    def heartbeat() -> None:
        with suppress(OSError):
            while True:
                time.sleep(_HEARTBEAT_SECONDS)
                with lock:
                    _send(None, answers)

    for work in (listen, heartbeat):
        threading.Thread(target=work, daemon=True).start()
    host = Host()
    with suppress(OSError):
        while True:
            outcome = host.run(calls.get())
            with lock:
                _send(outcome, answers)
    os._exit(0)


if __name__ == "__main__":
    _serve()
