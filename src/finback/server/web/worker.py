"""Renders Markdown in a separate process.

A thread would compete with the engine for the GIL. A regular expression that backtracks on a
hostile text also holds the GIL, and cannot be stopped.
"""

import asyncio
import atexit
import contextlib
import json
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from finback.server.web import markdown
from finback.server.web.markdown import Rendered

log = logging.getLogger(__name__)
_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]


class Renderer:
    """Drives the rendering process. A text that takes longer than `seconds` comes back plain."""

    def __init__(self, seconds: float = 5.0) -> None:
        self.seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._turns = ThreadPoolExecutor(1, "finback-render")
        atexit.register(self.close)

    async def render(self, text: str) -> Rendered:
        return await asyncio.wrap_future(self._turns.submit(self._render, text))

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()

    def _render(self, text: str) -> Rendered:
        try:
            process = self._running()
            deadline = threading.Timer(self.seconds, process.kill)
            deadline.start()
            try:
                return _ask(process, text)
            finally:
                deadline.cancel()
        except (OSError, ValueError):
            log.warning("The web chat shows a text plain: its renderer was too slow or stopped.")
            self.close()
            return markdown.plain(text)

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            _ask(self._process, "")  # so that start-up time does not count against a text
        return self._process


def _ask(process: subprocess.Popen[bytes], text: str) -> Rendered:
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps(text).encode() + b"\n")
    process.stdin.flush()
    return Rendered(*json.loads(process.stdout.readline()))


def main() -> None:
    """Renders texts from standard input until it ends, ignoring the Ctrl-C meant for the server."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin:
        print(json.dumps(markdown.render(json.loads(line))), flush=True)
