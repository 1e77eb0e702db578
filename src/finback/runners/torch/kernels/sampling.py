"""Gumbel-max with top-p and min-p, and no sort.

The whole card races chunks of the vocabulary. A winner that top-p and min-p allow has won among
the allowed too. One that they do not leaves, with all that are no likelier, and the rest race again
on the same noise.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch import noise, plain
from finback.runners.torch.kernels.launch import cdiv, follow, kernel, power_of_two

_CHUNK = 2048
_PEAK, _MASS, _PACE, _WINNER, _BROKEN = map(tl.constexpr, range(5))  # what is noted of a chunk
_NOTES = tl.constexpr(5)
_NEVER = tl.constexpr(float("-inf"))
_INCREMENT = tl.constexpr(noise.INCREMENT)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(noise.FIRST_FACTOR), tl.constexpr(noise.SECOND_FACTOR)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(plain.NOT_FINITE), tl.constexpr(plain.NOTHING_ALLOWED)


def sample(logits: Tensor, scores: Tensor, settings: Tensor, keys: Tensor, out: Tensor) -> None:
    rows, size = scores.shape
    chunks = cdiv(size, _CHUNK)
    notes = scores.new_empty((rows, chunks, _NOTES.value))
    _survey[rows, chunks](
        logits, logits.stride(0), scores, scores.stride(0), settings, keys, notes, size,
        CHUNK=_CHUNK, num_warps=8,
    )  # fmt: skip
    _choose[(rows,)](
        scores, scores.stride(0), settings, keys, notes, chunks, out, size,
        CHUNKS=power_of_two(chunks), STRIDE=4 * _CHUNK, num_warps=16,
    )  # fmt: skip


@kernel()
def _survey(
    logits, logits_stride, scores, stride, settings, keys, notes, size, CHUNK: tl.constexpr
):
    follow()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    tokens = first + tl.arange(0, CHUNK)
    raw = tl.load(logits + row * logits_stride + tokens, tokens < size, 0)
    own = tl.load(scores + row * stride + tokens, tokens < size, _NEVER)
    temperature, peak = tl.load(settings + 3 * row), tl.max(own)
    paces, mass = own, 0.0
    if temperature > 0 and peak > _NEVER:
        paces = own / temperature + _gumbel(tl.load(keys + row), tokens)
        mass = tl.sum(tl.exp((own - peak) / temperature))
    pace, winner = tl.max(paces, 0, return_indices=True)

    notes += (row * tl.num_programs(1) + tl.program_id(1)) * _NOTES
    tl.store(notes + _PEAK, peak)
    tl.store(notes + _MASS, mass)
    tl.store(notes + _PACE, pace)
    tl.store(notes + _WINNER, (first + winner).to(tl.float32))
    tl.store(notes + _BROKEN, tl.max(tl.where(tl.abs(raw) < float("inf"), 0.0, 1.0)))


@kernel()
def _choose(
    scores, stride, settings, keys, notes, chunks, out, size,
    CHUNKS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    follow()
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    scores += row * stride
    notes += row * chunks * _NOTES
    noted, real = notes + chunk * _NOTES, chunk < chunks
    peaks = tl.load(noted + _PEAK, real, _NEVER)
    peak, best = tl.max(peaks), tl.argmax(tl.load(noted + _PACE, real, _NEVER), 0)
    temperature = tl.load(settings + 3 * row)
    top_p, min_p = tl.load(settings + 3 * row + 1), tl.load(settings + 3 * row + 2)

    if tl.max(tl.load(noted + _BROKEN, real, 0)) > 0:
        winner = tl.full((), _NOT_FINITE, tl.int32)
    elif peak == _NEVER:
        winner = tl.full((), _NOTHING_ALLOWED, tl.int32)
    else:
        winner = tl.load(notes + best * _NOTES + _WINNER).to(tl.int32)
        if temperature > 0:
            mass = tl.sum(tl.load(noted + _MASS, real, 0) * tl.exp((peaks - peak) / temperature))
            score = tl.load(scores + winner)
            while score < peak:  # each round raises it, and the likeliest is always allowed
                refused = tl.exp((score - peak) / temperature) < min_p
                if top_p < 1:
                    ahead = _mass_above(scores, size, score, peak, temperature, STRIDE)
                    refused |= ahead >= top_p * mass
                if refused:
                    winner = _race(scores, size, score, temperature, tl.load(keys + row), STRIDE)
                    score = tl.load(scores + winner)
                else:
                    score = peak
    tl.store(out + row, winner)


@triton.jit
def _mass_above(scores, size, floor, peak, temperature, STRIDE: tl.constexpr):
    masses = tl.zeros((STRIDE,), tl.float32)
    for first in range(0, size, STRIDE):
        tokens = first + tl.arange(0, STRIDE)
        own = tl.load(scores + tokens, tokens < size, _NEVER)
        masses += tl.where(own > floor, tl.exp((own - peak) / temperature), 0)
    return tl.sum(masses)


@triton.jit
def _race(scores, size, floor, temperature, key, STRIDE: tl.constexpr):
    """Among the tokens that score above the floor."""
    record, winner = tl.full((), _NEVER, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, size, STRIDE):
        tokens = first + tl.arange(0, STRIDE)
        own = tl.load(scores + tokens, tokens < size, _NEVER)
        paces = tl.where(own > floor, own / temperature + _gumbel(key, tokens), _NEVER)
        pace, best = tl.max(paces, 0, return_indices=True)
        winner, record = tl.where(pace > record, first + best, winner), tl.maximum(pace, record)
    return winner


@triton.jit
def _gumbel(key, tokens):
    x = (key + tokens).to(tl.uint64) + _INCREMENT
    x = (x ^ x >> 30) * _FIRST_FACTOR
    x = (x ^ x >> 27) * _SECOND_FACTOR
    uniform = ((x >> 41).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))
