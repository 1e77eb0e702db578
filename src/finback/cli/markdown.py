"""Markdown on a terminal, while it is still being written."""

import re

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

# Rich would drop anything that looks like HTML, and the backslashes of a model's LaTeX.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["escape", "entity", "reference"])
)


def _render(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = _PARSER.parse(text)
    for inline in markdown.parsed:
        for token in inline.children or ():
            if token.type == "softbreak":  # models mean their line breaks
                token.type = "hardbreak"
    return markdown


class MarkdownStream:
    """Finished blocks are printed for good; only the last is redrawn, so length costs nothing."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open = ""
        self._live = Live(
            self, console=console, transient=True, refresh_per_second=8, redirect_stderr=False
        )

    def write(self, text: str) -> None:
        self._live.start()
        self._open += text
        if "\n" not in text:
            return
        # An unfinished line may yet turn out to belong to the block above it.
        lines = re.findall(r"[^\n]*\n", self._open)
        starts = [t.map[0] for t in _PARSER.parse("".join(lines)) if t.level == 0 and t.map]
        if len(starts) > 1:
            finished = "".join(lines[: starts[-1]])
            self._open = self._open[len(finished) :]
            self._live.refresh()
            self._print(finished)
            self._console.print()

    def close(self) -> None:
        last, self._open = self._open, ""
        self._live.stop()
        if last.strip():
            self._print(last)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = console.render_lines(_render(self._open), options.reset_height(), pad=False)
        # No newline after the last: Live would not count that line, and so fail to erase the first.
        for number, line in enumerate(lines[-max(1, console.height - 2) :]):
            yield from [Segment.line()] * (number > 0) + line

    def _print(self, text: str) -> None:
        lines = self._console.render_lines(_render(text), pad=False)
        while lines and not any(segment.text for segment in lines[0]):
            del lines[0]
        self._console.print(SegmentLines(lines, new_lines=True), end="")
