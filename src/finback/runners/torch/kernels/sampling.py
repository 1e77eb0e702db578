"""Gumbel-max sampling with top-p and min-p, and no sort.

The first kernel finds each chunk's Gumbel-max winner, and the second the row's. If top-p and min-p
allow that token, it is also the winner among the allowed tokens. Otherwise it is dropped with every
token that is no likelier, and Gumbel-max runs again on the same noise.
"""

import triton
import triton.language as tl
from torch import Tensor

from finback.runners.torch import noise, plain
from finback.runners.torch.kernels.launch import cdiv, kernel, pdl_wait, power_of_two

_CHUNK = 2048
_PEAK, _MASS, _NOISY_MAX, _WINNER, _BROKEN = map(
    tl.constexpr, range(5)
)  # the statistics of a chunk
_STATS = tl.constexpr(5)
_NEG_INF = tl.constexpr(float("-inf"))
_INCREMENT = tl.constexpr(noise.INCREMENT)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(noise.FIRST_FACTOR), tl.constexpr(noise.SECOND_FACTOR)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(plain.NOT_FINITE), tl.constexpr(plain.NOTHING_ALLOWED)


def sample(logits: Tensor, scores: Tensor, settings: Tensor, keys: Tensor, out: Tensor) -> None:
    rows, size = scores.shape
    chunks = cdiv(size, _CHUNK)
    stats = scores.new_empty((rows, chunks, _STATS.value))
    _scan_chunks[rows, chunks](
        logits, logits.stride(0), scores, scores.stride(0), settings, keys, stats, size,
        CHUNK=_CHUNK, num_warps=8,
    )  # fmt: skip
    _choose[(rows,)](
        scores, scores.stride(0), settings, keys, stats, chunks, out, size,
        CHUNKS=power_of_two(chunks), STRIDE=4 * _CHUNK, num_warps=16,
    )  # fmt: skip


@kernel()
def _scan_chunks(
    logits, logits_stride, scores, stride, settings, keys, stats, size, CHUNK: tl.constexpr
):
    pdl_wait()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    tokens = first + tl.arange(0, CHUNK)
    raw = tl.load(logits + row * logits_stride + tokens, tokens < size, 0)
    own = tl.load(scores + row * stride + tokens, tokens < size, _NEG_INF)
    temperature, peak = tl.load(settings + 3 * row), tl.max(own)
    perturbed, mass = own, 0.0
    if temperature > 0 and peak > _NEG_INF:
        perturbed = own / temperature + _gumbel(tl.load(keys + row), tokens)
        mass = tl.sum(tl.exp((own - peak) / temperature))
    noisy_max, winner = tl.max(perturbed, 0, return_indices=True)

    stats += (row * tl.num_programs(1) + tl.program_id(1)) * _STATS
    tl.store(stats + _PEAK, peak)
    tl.store(stats + _MASS, mass)
    tl.store(stats + _NOISY_MAX, noisy_max)
    tl.store(stats + _WINNER, (first + winner).to(tl.float32))
    tl.store(stats + _BROKEN, tl.max(tl.where(tl.abs(raw) < float("inf"), 0.0, 1.0)))


@kernel()
def _choose(
    scores, stride, settings, keys, stats, chunks, out, size,
    CHUNKS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    scores += row * stride
    stats += row * chunks * _STATS
    chunk_stats, real = stats + chunk * _STATS, chunk < chunks
    peaks = tl.load(chunk_stats + _PEAK, real, _NEG_INF)
    peak, best = tl.max(peaks), tl.argmax(tl.load(chunk_stats + _NOISY_MAX, real, _NEG_INF), 0)
    temperature = tl.load(settings + 3 * row)
    top_p, min_p = tl.load(settings + 3 * row + 1), tl.load(settings + 3 * row + 2)

    if tl.max(tl.load(chunk_stats + _BROKEN, real, 0)) > 0:
        winner = tl.full((), _NOT_FINITE, tl.int32)
    elif peak == _NEG_INF:
        winner = tl.full((), _NOTHING_ALLOWED, tl.int32)
    else:
        winner = tl.load(stats + best * _STATS + _WINNER).to(tl.int32)
        if temperature > 0:
            mass = tl.sum(
                tl.load(chunk_stats + _MASS, real, 0) * tl.exp((peaks - peak) / temperature)
            )
            score = tl.load(scores + winner)
            while score < peak:  # each round raises it, and the likeliest is always allowed
                refused = tl.exp((score - peak) / temperature) < min_p
                if top_p < 1:
                    ahead = _mass_above(scores, size, score, peak, temperature, STRIDE)
                    refused |= ahead >= top_p * mass
                if refused:
                    winner = _gumbel_max(
                        scores, size, score, temperature, tl.load(keys + row), STRIDE
                    )
                    score = tl.load(scores + winner)
                else:
                    score = peak
    tl.store(out + row, winner)


@triton.jit
def _mass_above(scores, size, floor, peak, temperature, STRIDE: tl.constexpr):
    lse = tl.zeros((STRIDE,), tl.float32)
    for first in range(0, size, STRIDE):
        tokens = first + tl.arange(0, STRIDE)
        own = tl.load(scores + tokens, tokens < size, _NEG_INF)
        lse += tl.where(own > floor, tl.exp((own - peak) / temperature), 0)
    return tl.sum(lse)


@triton.jit
def _gumbel_max(scores, size, floor, temperature, key, STRIDE: tl.constexpr):
    """Returns the Gumbel-max winner among the tokens that score above `floor`."""
    record, winner = tl.full((), _NEG_INF, tl.float32), tl.full((), 0, tl.int32)
    for first in range(0, size, STRIDE):
        tokens = first + tl.arange(0, STRIDE)
        own = tl.load(scores + tokens, tokens < size, _NEG_INF)
        perturbed = tl.where(own > floor, own / temperature + _gumbel(key, tokens), _NEG_INF)
        noisy_max, best = tl.max(perturbed, 0, return_indices=True)
        winner, record = (
            tl.where(noisy_max > record, first + best, winner),
            tl.maximum(noisy_max, record),
        )
    return winner


@triton.jit
def _gumbel(key, tokens):
    x = (key + tokens).to(tl.uint64) + _INCREMENT
    x = (x ^ x >> 30) * _FIRST_FACTOR
    x = (x ^ x >> 27) * _SECOND_FACTOR
    uniform = ((x >> 41).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))
