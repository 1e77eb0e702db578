"""Finished responses, which a later request may name. They are kept in memory only."""

import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from finback.server import limits
from finback.server.errors import ApiError


@dataclass(frozen=True)
class Stored:
    # Stored as JSON text, whose size in memory is known.
    items: str  # all of the conversation, its output included
    document: str

    @property
    def size(self) -> int:
        return len(self.items) + len(self.document) + 500


class ResponseStore:
    """Stores responses for each API key, and evicts the least recently used first."""

    def __init__(self) -> None:
        self._responses: defaultdict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: defaultdict[str, int] = defaultdict(int)
        self._lock = threading.Lock()

    def add(self, client: str, id: str, stored: Stored) -> None:
        with self._lock:
            own = self._responses[client]
            own[id] = stored
            self._sizes[client] += stored.size
            while self._sizes[client] > limits.STORED_RESPONSES:
                self._sizes[client] -= own.popitem(last=False)[1].size

    def get(self, client: str, id: str, param: str | None = None) -> Stored:
        with self._lock:
            if id not in (own := self._responses[client]):
                message = (
                    f"No response {id!r:.100} is kept here. Send the whole conversation as input."
                )
                raise ApiError(404, message, param=param, code="previous_response_not_found")
            own.move_to_end(id)
            return own[id]

    def remove(self, client: str, id: str) -> None:
        self.get(client, id)
        with self._lock:
            if stored := self._responses[client].pop(id, None):
                self._sizes[client] -= stored.size
