"""Shows the progress of long work on stderr."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from finback.files.storage import format_size

log = logging.getLogger(__name__)

# In place of stderr, what is told of the work that begins in this context: what it is, how much of
# it has just been done, and its total.
listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)


@contextmanager
def track(description: str, total: int, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, or one line in a log, and yields a function that advances it."""
    if listen := listener.get():
        yield lambda done: listen(description, done, total)
        return
    if not (sys.stderr and sys.stderr.isatty()):
        count = f"{total} {unit.removesuffix('s') if total == 1 else unit}"
        log.info("%s (%s)", description, format_size(total) if unit == "bytes" else count)
        yield lambda _: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn() if unit == "bytes" else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.advance(task, done)
