"""Choosing the engine for a request: the one that has its prefix, unless that is much busier."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_RUN = 32  # tokens
_REMEMBERED = 1 << 16  # runs, for each engine
_SLACK, _RATIO = 2, 1.25  # how much busier than the idlest it may be


class Affinity(Generic[Key]):
    """It goes by what it has sent where. A wrong guess costs only a prefill."""

    def __init__(self) -> None:
        self._sent: dict[Key, OrderedDict[int, None]] = {}

    def choose(self, tokens: "array[int]", loads: Mapping[Key, int], salt: str = "") -> Key:
        self._sent = {key: self._sent.get(key, OrderedDict()) for key in loads}
        if len(loads) == 1:
            return next(iter(loads))
        prefixes = [hash(salt)]
        for end in range(_RUN, len(tokens) + 1, _RUN):
            prefixes.append(hash((prefixes[-1], tokens[end - _RUN : end].tobytes())))
        del prefixes[0]

        def merit(key: Key) -> tuple[int, int, int]:
            sent = self._sent[key]
            return sum(1 for _ in takewhile(sent.__contains__, prefixes)), -loads[key], -len(sent)

        most = min(loads.values()) * _RATIO + _SLACK
        chosen = max((key for key, load in loads.items() if load <= most), key=merit)
        sent = self._sent[chosen]
        for prefix in reversed(prefixes):  # so that the beginning is forgotten last
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > _REMEMBERED:
            sent.popitem(last=False)
        return chosen
