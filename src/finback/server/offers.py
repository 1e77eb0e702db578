"""The models that requests may name. A request's text is only ever looked up here."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

from finback.chat.formats.registry import suggests_thinking
from finback.errors import FinbackError
from finback.formats.base import Checkpoint
from finback.hub.catalog import CATALOG
from finback.hub.dummy import SUFFIX
from finback.hub.ollama import SHORT_NAMES
from finback.hub.stores import Stored, stored_models
from finback.runners.plan import Plan
from finback.server.errors import ApiError

log = logging.getLogger(__name__)


@dataclass
class Offer:
    source: str  # what opens it
    names: Sequence[str]  # that are listed
    aliases: Sequence[str]
    family: str
    precision: str
    parameters: int
    size: int  # bytes of its weights
    context: int
    template: str
    thinks: bool  # by its templates, since reading its tokenizer would take long
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def of(cls, source: str, chosen: Plan, names: Sequence[str] | None = None) -> Self:
        """Unless it is given names of its own, it answers to all that it is known by."""
        repo = chosen.checkpoint.name.removesuffix(SUFFIX)
        short = [name for name, entry in CATALOG.items() if entry.repo == repo]
        ollamas = [theirs for theirs, ours in SHORT_NAMES.items() if ours in short]
        shapes = chosen.graph.shapes.values() if chosen.graph else ()
        templates = [
            chosen.options.chat_template or "",
            chosen.checkpoint.tokenizer.chat_template or "",
        ]
        return cls(
            source=source,
            names=names or [source],
            aliases=[] if names or Path(repo).is_absolute() else [repo, *short, *ollamas],
            family=chosen.config.model_type,
            precision=chosen.precision,
            parameters=sum(map(math.prod, shapes)),
            size=chosen.size.weights,
            context=chosen.context,
            template=templates[0] or templates[1],
            thinks=not templates[1] or suggests_thinking("".join(templates)),
        )


class Offers:
    def __init__(self, named: Iterable[Offer]) -> None:
        self.all = list(named)

    def refresh(self) -> None:
        """It may read files, so it is called off the event loop."""

    def find(self, name: str) -> Offer | None:
        """Ollama's clients add or leave out the tag `latest`, and put the Hub's site first."""
        name = name.removeprefix("hf.co/") if all(name not in o.names for o in self.all) else name
        spellings = {name, name.removesuffix(":latest"), f"{name}:latest"}
        listed = (offer for offer in self.all if not spellings.isdisjoint(offer.names))
        known = (offer for offer in self.all if not spellings.isdisjoint(offer.aliases))
        tagged = (
            offer for offer in self.all if offer.source.startswith(f"{name}:") and "/" in name
        )
        return next(chain(listed, known, tagged), None)

    def unknown(self, name: str | None) -> ApiError:
        names = [name for offer in self.all for name in offer.names]
        advice = (
            f"Ask for {' or '.join(names[:20])}."
            if names
            else "`finback models pull r1-1.5b` fetches one."
        )
        cause = f"There is no model {name!r:.200} here." if name else "There is no model here."
        return ApiError(404, f"{cause} {advice}", param="model", code="model_not_found")


class MachineOffers(Offers):
    """All that are downloaded whole and can run. The list follows the disk."""

    def __init__(self, planner: Callable[[Checkpoint], Plan]) -> None:
        self._planner, self._lock = planner, threading.Lock()
        self._known: dict[tuple[str, int], Offer | None] = {}
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            stored = {(each.name, each.size): each for each in stored_models()}
            known = self._known
            self._known = {
                key: known[key] if key in known else self._offer(each)
                for key, each in stored.items()
            }
            self.all = list(
                {offer.source: offer for offer in self._known.values() if offer}.values()
            )

    def _offer(self, stored: Stored) -> Offer | None:
        short = (name for name, entry in CATALOG.items() if entry.repo == stored.name)
        try:
            return Offer.of(next(short, stored.name), self._planner(stored.open()))
        except FinbackError as error:
            log.debug("%s is not offered: %s", stored.name, error)
            return None
