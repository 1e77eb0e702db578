"""Prefix affinity: routes a request to the engine that has probably cached its prefix.

An engine that is much busier than the others is passed over.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_BLOCK = 32  # tokens
_REMEMBERED = 1 << 16  # blocks, for each engine
_SLACK, _RATIO = 2, 1.25  # how much busier than the idlest engine the chosen one may be


class PrefixAffinity(Generic[Key]):
    """Guesses each engine's prefix cache from the prompts that were sent to it."""

    def __init__(self) -> None:
        self._sent: dict[Key, OrderedDict[int, None]] = {}

    def choose(self, tokens: "array[int]", loads: Mapping[Key, int], salt: str = "") -> Key:
        self._sent = {key: self._sent.get(key, OrderedDict()) for key in loads}
        if len(loads) == 1:
            return next(iter(loads))
        prefixes = [hash(salt)]
        for end in range(_BLOCK, len(tokens) + 1, _BLOCK):
            prefixes.append(hash((prefixes[-1], tokens[end - _BLOCK : end].tobytes())))
        del prefixes[0]

        def preference(key: Key) -> tuple[int, int, int]:
            sent = self._sent[key]
            return sum(1 for _ in takewhile(sent.__contains__, prefixes)), -loads[key], -len(sent)

        max_load = min(loads.values()) * _RATIO + _SLACK
        chosen = max((key for key, load in loads.items() if load <= max_load), key=preference)
        sent = self._sent[chosen]
        for prefix in reversed(prefixes):  # so that the beginning is forgotten last
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > _REMEMBERED:
            sent.popitem(last=False)
        return chosen
