"""The bit layouts of the GGUF tensor types that the native runner uses without requantising."""

import numpy as np

from finback.quant.records import Field, Part, RecordType, at

_J, _I = np.arange(32), np.arange(256)  # indices of a block's 32 or 256 weights
_G, _H = np.arange(8), np.arange(16)  # indices of a block's groups of 32 or 16 weights
_SIGN = 0x8000  # fp16's sign bit: K-quants store the negative of each minimum

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)  # doubled


def half(byte: int, flip: int = 0) -> Field:
    return at(8 * byte, 16, flip=flip)


def _nibbles(byte: int, weights: np.ndarray = _J, run: int = 16) -> np.ndarray:
    """Returns the bit position of each weight's 4-bit code in a GGUF block.

    The codes start at the offset `byte`. Within each group of `run` bytes, the low nibbles come
    first and the high nibbles follow.
    """
    return np.asarray(
        8 * (byte + weights // (2 * run) * run + weights % run) + weights // run % 2 * 4
    )


def _pairs(byte: int) -> np.ndarray:
    """Returns the bit position of each weight's 2-bit field in a GGUF block.

    The fields start at the offset `byte`. Every 32 bytes hold the fields of 128 weights.
    """
    return np.asarray(8 * (byte + _I // 128 * 32 + _I % 32) + _I // 32 % 4 * 2)


def _singles(byte: int) -> Part:
    return Part(8 * (byte + _I % 32) + _I // 32, 1)


def _six_bits(byte: int, nibble: int) -> Field:
    """Describes the eight 6-bit scales or minimums of Q4_K and Q5_K.

    Four have a byte each. Each of the others is a nibble plus the two spare bits of such a byte.
    """
    low = np.where(_G < 4, 8 * (byte + _G), 8 * (8 + _G) + 4 * nibble)
    return at(low, 4, Part(8 * (byte + _G % 4) + np.where(_G < 4, 4, 6), 2))


def _less_32(low: np.ndarray, high: np.ndarray) -> Field:
    """Describes a 6-bit field that is stored with an offset of 32, so that it reads as an int8.

    Inverting and extending the top bit subtracts the 32.
    """
    return at(low, 4, Part(high, 2), Part(high + 1, 1), Part(high + 1, 1), flip=0xE0)


def _k_quant(name: str, record: int, tiles: str, codes: Field) -> RecordType:
    return RecordType(
        precision=name,
        record=record,
        tiles=tiles,
        codes=codes,
        factor=half(0),
        steps=_six_bits(4, 0),
        minimum_factor=half(2, _SIGN),
        minimum_steps=_six_bits(8, 1),
    )


def _small(name: str, record: int, tiles: str, codes: Field) -> RecordType:
    minimum = half(2) if tiles.endswith("_min") else None
    table = _IQ4 if tiles == "lookup4" else None
    return RecordType(
        precision=name,
        record=record,
        tiles=tiles,
        codes=codes,
        factor=half(0),
        minimum_factor=minimum,
        table=table,
    )


def _mxfp4(codes: Field) -> RecordType:
    return RecordType(
        precision="MXFP4",
        record=17,
        tiles="mxfp4",
        codes=codes,
        factor=at(0, 8),
        table=_E2M1,
        gain=0.5,
    )


# By GGML type id.
RECORD_TYPES = {
    2: _small("Q4_0", 18, "int4", at(_nibbles(2), 4)),
    3: _small("Q4_1", 20, "int4_min", at(_nibbles(4), 4)),
    6: _small("Q5_0", 22, "int5", at(_nibbles(6), 4, Part(16 + _J, 1))),
    7: _small("Q5_1", 24, "int5_min", at(_nibbles(8), 4, Part(32 + _J, 1))),
    8: _small("Q8_0", 34, "int8", at(8 * (2 + _J), 8, flip=0x80)),
    10: RecordType(
        precision="Q2_K",
        record=84,
        tiles="int2_k",
        codes=at(_pairs(16), 2),
        factor=half(80),
        steps=at(8 * _H, 4),
        minimum_factor=half(82, _SIGN),
        minimum_steps=at(8 * _H + 4, 4),
    ),
    11: RecordType(
        precision="Q3_K",
        record=110,
        tiles="int3_k",
        codes=at(_pairs(32), 2, _singles(0)),
        factor=half(108),
        steps=_less_32(_nibbles(96, _H, 8), 8 * (104 + _H % 4) + _H // 4 * 2),
    ),
    12: _k_quant("Q4_K", 144, "int4_k", at(_nibbles(16, _I, 32), 4)),
    13: _k_quant("Q5_K", 176, "int5_k", at(_nibbles(48, _I, 32), 4, _singles(16))),
    14: RecordType(
        precision="Q6_K",
        record=210,
        tiles="int6_k",
        codes=at(_nibbles(0, _I, 64), 4, Part(_pairs(128), 2)),
        factor=half(208),
        steps=at(8 * (192 + _H), 8),
    ),
    20: _small("IQ4_NL", 18, "lookup4", at(_nibbles(2), 4)),
    23: RecordType(
        precision="IQ4_XS",
        record=136,
        tiles="lookup4_k",
        codes=at(_nibbles(8, _I), 4),
        factor=half(0),
        steps=_less_32(32 + 4 * _G, 16 + 2 * _G),
        table=_IQ4,
    ),
    39: _mxfp4(at(_nibbles(1), 4)),
    # Ollama's first gpt-oss files reuse this retired id for MXFP4 with adjacent nibbles in order.
    4: _mxfp4(at(8 + 4 * _J, 4)),
}
