"""Stop strings, matched on text that arrives in arbitrary pieces."""

from collections.abc import Sequence

from finback.tokenizer.tokenizer import partial_match


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = ""  # the stop string that matched, if any
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """Takes more text, and returns what is now certain to come before any stop string."""
        if self.stopped:
            return ""
        text = self._held + text
        # The one that ends first wins, as it would if the text came a character at a time.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[:start]
        certain = len(text) - partial_match(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
