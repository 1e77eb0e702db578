import numpy as np
import pytest

from finback.quant.integer import INT4, INT8, Integer
from finback.quant.lookup import LOOKUP
from finback.quant.quantize import convert, search

WEIGHTS = np.random.default_rng(0).standard_normal((64, 200), np.float32) * 0.05


@pytest.mark.parametrize(
    ("encoding", "bound"), [(INT4, 0.085), (Integer(4, 64, False), 0.09), (INT8, 0.0055)]
)
def test_the_error_is_small(isa, encoding, bound):
    error = search(WEIGHTS, encoding).decode() - WEIGHTS
    assert np.linalg.norm(error) / np.linalg.norm(WEIGHTS) < bound


def test_weights_that_lie_on_a_grid_are_kept_exactly(isa):
    grid = np.tile(np.arange(-8, 8, dtype=np.float32), 2)
    rows = np.stack([grid * 0.25, grid * -4, grid * 0])
    assert np.array_equal(search(rows, INT4).decode(), rows)


def test_important_columns_are_rounded_better():
    importance = np.where(np.arange(200) % 16, 1, 1000).astype(np.float32)
    plain, weighted = (search(WEIGHTS, INT4, i).decode() - WEIGHTS for i in (None, importance))
    assert weighted[:, ::16].std() < plain[:, ::16].std() < weighted.std()


def test_blocks_are_not_rounded_twice():
    blocks = search(WEIGHTS, INT4)
    assert convert(blocks, INT4) is blocks


def test_lookup_loses_less_than_even_steps_and_keeps_what_lies_on_its_table(isa):
    even, bent = (np.square(search(WEIGHTS, e).decode() - WEIGHTS).mean() for e in (INT4, LOOKUP))
    assert bent < 0.93 * even
    rows = np.tile(LOOKUP.table, (3, 2)) * np.array([[0.25], [-4], [0]], np.float32)
    assert np.array_equal(search(rows, LOOKUP).decode(), rows)
