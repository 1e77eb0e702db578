"""Checks the NumPy decoder and the kernels against the gguf package, for every GGUF type."""

import gguf
import numpy as np
import pytest
from support.gguf_files import Type, random_records

from finback import _core
from finback.formats.gguf.container import TensorInfo
from finback.formats.gguf.tensors import decoded
from finback.graph.ops import Param
from finback.quant.codebooks import CODEBOOKS
from finback.quant.encoding import to_floats
from finback.quant.gguf import RECORD_TYPES
from finback.quant.quantize import convert
from finback.runners.activations import Buffer, Form
from finback.runners.native.packing import Packed

ROWS, COLUMNS = 45, 512


def both(kind):
    data = random_records(kind, ROWS, COLUMNS // gguf.GGML_QUANT_SIZES[kind][0])
    return decoded(TensorInfo("", (ROWS, COLUMNS), kind, 0), data.ravel()), gguf.dequantize(
        data, kind
    )


@pytest.fixture(
    params=[kind for kind in Type if kind in RECORD_TYPES | CODEBOOKS], ids=lambda kind: kind.name
)
def kind(request):
    return request.param


def test_it_decodes_exactly_as_the_gguf_package_does(kind):
    ours, theirs = both(kind)
    assert str(ours.encoding) == kind.name and ours.finite
    assert np.array_equal(ours.decode(), theirs)
    if plain := ours.encoding.plain:
        assert np.array_equal(to_floats(convert(ours, plain, None)), theirs)


def test_the_kernels_read_the_same_weights_in_about_the_same_bytes(kind, isa):
    rows, exact = both(kind)
    packed = Packed(Param("", exact.shape, rows.encoding), "matrix")
    tiles, (block, size) = packed.pack(rows), gguf.GGML_QUANT_SIZES[kind]
    assert tiles.shape == packed.shape and tiles.size == rows.encoding.size((64, COLUMNS))
    most = {"IQ1": 3.57, "IQ2": 3.57, "IQ3": 4.32}.get(kind.name[:3], 1.04 * 8 * size / block)
    assert 8 * tiles.size / (64 * COLUMNS) <= most

    # Each row of the identity picks out one column.
    x, blocks, out = (
        Buffer(Form(*f), COLUMNS)
        for f in [(COLUMNS, True, False), (COLUMNS, True, True), (ROWS, True, False)]
    )
    x.rows[:] = np.eye(COLUMNS) / 2
    plan, every = _core.Plan(_core.Pool(1), isa, COLUMNS), np.arange(COLUMNS, dtype=np.int32)
    plan.add(x.activation, x.activation, blocks.activation)
    plan.matmul(
        blocks.activation,
        None,
        [_core.Projection(packed.matrix(tiles), None, None, out.activation, None)],
        None,
    )
    ends = np.array([0, COLUMNS], np.int32)
    plan.run(every, every, ends, [every], ends, every)
    peaks = abs(exact).reshape(ROWS, -1, block).max(2).repeat(block, 1)
    assert (abs(out.rows.T - exact) <= 4e-6 * peaks).all()


def test_a_scale_that_is_not_finite_is_noticed(kind):
    size = gguf.GGML_QUANT_SIZES[kind]
    assert not decoded(
        TensorInfo("", (1, size[0]), kind, 0), np.full(size[1], 255, np.uint8)
    ).finite
