"""What is piped to a command."""

import io
import logging
import os
import sys
import threading
from contextlib import suppress

from finback.files.text import decode_lines

log = logging.getLogger(__name__)

PATIENCE = 3.0  # seconds


def read_piped(*, wait: bool) -> str:
    """All of standard input. Without `wait`, nothing if it stays open and silent, as it does
    under many programs that start others."""
    if not sys.stdin:
        return ""
    first: list[bytes] = []
    if not wait:
        # A thread, since Windows cannot poll a pipe; and os.read, which holds no lock at exit.
        reader = threading.Thread(target=_read_first, args=[first], daemon=True)
        reader.start()
        reader.join(PATIENCE)
        if reader.is_alive():
            log.warning(
                "Standard input was silent for %g s, so it is left out. --stdin waits for it, "
                "and --no-stdin does not look.",
                PATIENCE,
            )
        if not any(first):
            return ""
    data = io.BufferedReader(io.BytesIO(b"".join([*first, sys.stdin.buffer.read()])))
    return "".join(decode_lines(data, "Standard input")).rstrip("\n")


def _read_first(into: list[bytes]) -> None:
    with suppress(OSError):  # nohup leaves it open only for writing
        into.append(os.read(sys.stdin.fileno(), 1 << 16))
