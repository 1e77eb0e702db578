"""The draft tokens of one sequence in one step."""

from collections.abc import Sequence
from dataclasses import dataclass

ROOT = -1  # the sequence's last token, as a parent


@dataclass(frozen=True, slots=True)
class DraftTree:
    """Each draft follows an earlier one or the root, and no two that follow the same are equal."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def path(self, draft: int) -> list[int]:
        """The tokens from the root to this draft."""
        return [] if draft == ROOT else [*self.path(self.parents[draft]), self.tokens[draft]]

    def children(self, draft: int) -> dict[int, int]:
        """By their tokens."""
        return {self.tokens[i]: i for i, parent in enumerate(self.parents) if parent == draft}


NO_DRAFTS = DraftTree()
