"""Handles key presses while the model is replying."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from finback.api import Stream

_POLL_SECONDS = 0.03


@contextmanager
def answer_on_tab(stream: Stream) -> Iterator[None]:
    """Makes Tab end the stream's thinking. Other keys are kept, unechoed, for the next prompt."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield
        return

    from prompt_toolkit.input import create_input
    from prompt_toolkit.input.typeahead import store_typeahead

    keyboard, done = create_input(), threading.Event()
    actions = {"\t": stream.answer_now, "\x03": stream.cancel}  # in raw mode, Ctrl-C is a key

    def read() -> None:
        for key in keyboard.read_keys():
            if key.data in actions:
                actions[key.data]()
            else:
                store_typeahead(keyboard, [key])

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            read()

    with keyboard.raw_mode():
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
    read()  # catches a Ctrl-C that was pressed at the last moment
