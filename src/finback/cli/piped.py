"""Reads text that is piped to a command."""

import io
import logging
import sys
import threading
from contextlib import suppress

from finback.files.text import decode_lines

log = logging.getLogger(__name__)

PATIENCE = 1.0  # seconds, after which the wait is announced


def read_piped() -> str:
    """Reads all of standard input, however long its writer takes."""
    if not sys.stdin:
        return ""
    message = "Waiting for standard input to end. --no-stdin goes on without it."
    notice = threading.Timer(PATIENCE, log.warning, [message])
    notice.daemon = True
    notice.start()
    data = b""
    try:
        with suppress(OSError):  # nohup leaves stdin open only for writing
            data = sys.stdin.buffer.read()
    finally:
        notice.cancel()
    return "".join(decode_lines(io.BufferedReader(io.BytesIO(data)), "Standard input")).rstrip("\n")
