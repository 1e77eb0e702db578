"""Rotary embeddings: from any spelling of their settings to frequencies."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finback.checkpoint.fields import Fields

MOST_HEAD_SIZE = 4096

_COMMON_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", _ORIGINAL, "beta_fast", "beta_slow", "truncate"}
    | {"attention_factor", "attn_factor", "mscale", "mscale_all_dim"},
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair (i, i + head size / 2)
    gain: float = 1.0  # on the cosines and sines

    @property
    def turns(self) -> bool:
        return any(self.frequencies)

    def switched_off(self) -> "Rope":
        """Every angle is zero, so a runner's usual kernels leave queries and keys as they are."""
        return Rope((0.0,) * len(self.frequencies))


def read_rope(config: Fields, head_size: int, context: int, theta: float = 10_000.0) -> Rope:
    """`theta` is the family's, for a config that names none."""
    # As in transformers, a rope_scaling that someone added to a newer config wins.
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    rope = older if older.data else newer
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _KEYS:
        raise rope.error("rope_type", f"is {kind!r}; the supported ones are {', '.join(_KEYS)}")
    given = {key for key, value in rope.data.items() if value is not None}
    if unknown := sorted(given - _COMMON_KEYS - _KEYS[kind]):
        raise rope.error(unknown[0], f"is no known setting of {kind} rope. Remove it if it is idle")
    for section in (config, rope):
        if section.get("partial_rotary_factor", float, 1.0) != 1:
            raise section.error("partial_rotary_factor", "is not supported")

    for section in (config, newer, older):
        if (theta := section.positive("rope_theta", theta)) <= 1:
            raise section.error("rope_theta", f"must be above 1, not {theta}")
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))

    # Every scaling slows some share of each frequency down by `factor`.
    factor, original = rope.positive("factor"), rope.count(_ORIGINAL, context)
    slowed, gain = np.ones_like(frequencies), 1.0
    if kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        slowed = 1 - _ramp(original * frequencies / math.tau, low, high)
    elif kind == "yarn":
        slowed, gain = _yarn_ramp(rope, head_size, theta, original), _yarn_gain(rope, factor)
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain)


def read_mscale(rope: Fields, key: str) -> float:
    """One of YaRN's weights, of which 0 means none."""
    return rope.positive(key) if rope.get(key, float, 0) else 0.0


def _ramp(x: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_ramp(rope: Fields, head_size: int, theta: float, original: int) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        return head_size * math.log(original / (times * math.tau)) / (2 * math.log(theta))

    low = pair_that_turns(rope.positive("beta_fast", 32))
    high = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_size // 2, dtype=np.float64), max(low, 0), min(high, head_size - 1))


def _yarn_gain(rope: Fields, factor: float) -> float:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    some, every = read_mscale(rope, "mscale"), read_mscale(rope, "mscale_all_dim")
    usual = gain(some) / gain(every) if some and every else gain(1)
    # R1-0528-Qwen3-8B's attn_factor is there to cancel the usual gain.
    return rope.positive("attention_factor", usual) * rope.positive("attn_factor", 1)
