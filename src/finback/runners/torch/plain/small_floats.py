"""Quantises activations to FP8 and MXFP4 in blocks along each row, without lookup tables."""

import torch
from torch import Tensor
from torch.nn import functional

_FP4_BLOCK = 32
_MOST = torch.finfo(torch.float8_e4m3fn).max


def to_fp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns e4m3 codes, and a scale for each block."""
    blocks = _blocks(x, block)
    scales = blocks.abs().amax(2).clamp(min=1e-12) / _MOST
    codes = (blocks / scales[..., None]).clamp(-_MOST, _MOST).flatten(1).to(torch.float8_e4m3fn)
    return codes, scales


def from_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def to_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns e2m1 codes, two to a byte, and each block's exponent, as AMD's Quark picks it."""
    blocks = _blocks(x, _FP4_BLOCK)
    exponents = ((blocks.abs().amax(2).view(torch.int32) + (1 << 21) >> 23) - 2).clamp(1, 254)
    size = blocks.abs() / torch.exp2(exponents - 127.0)[..., None]
    # The steps are 0.5 up to 2, 1 up to 4, and then 2.
    rank = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round().clamp(max=7)
    codes = rank.byte() + 8 * (blocks < 0).byte()
    return (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1), exponents.byte()


def from_fp4(packed: Tensor, exponents: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], 2).view(*exponents.shape, _FP4_BLOCK)
    rank = (codes & 7).float()
    size = torch.maximum(torch.maximum(rank / 2, rank - 2), 2 * rank - 8)
    values = torch.where(codes > 7, -size, size)
    return (values * torch.exp2(exponents - 127.0)[..., None]).flatten(1)


def _blocks(x: Tensor, size: int) -> Tensor:
    return functional.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
