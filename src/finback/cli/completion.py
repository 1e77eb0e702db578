"""Tab completion for the terminal chat."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document


class Commands(Completer):
    """Completes slash commands. `words` maps each word to more words, a function, or Path."""

    def __init__(self, words: dict[str, Any]) -> None:
        self._words = words

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        words: Any = self._words
        rest = document.text_before_cursor
        while isinstance(words, dict) and " " in rest:
            word, rest = rest.split(" ", 1)
            words = words.get(word)
        if words is Path:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), event)
        elif words and document.text.startswith("/"):
            found = (
                word for word in (words() if callable(words) else words) if word.startswith(rest)
            )
            yield from (Completion(word, -len(rest)) for word in found)
