import numpy as np
import pytest

from finback.quant.gptq import Statistics, gptq
from finback.quant.integer import INT4, Integer
from finback.quant.quantize import search

RANDOM = np.random.default_rng(0)
COLUMNS = 600  # more than one tile of the factorisation, and not whole blocks
MIXING = RANDOM.standard_normal((COLUMNS, COLUMNS)) * 0.97 ** np.arange(COLUMNS)[:, None]
INPUTS = (RANDOM.standard_normal((3000, COLUMNS)) @ MIXING).astype(np.float32)
WEIGHTS = RANDOM.standard_normal((24, COLUMNS), np.float32)


def as_in_the_paper(weights, grid, statistics):
    """Frantar et al.'s update by the inverse Hessian, column by column, in fp64."""
    order, hessian = statistics.order[::-1], INPUTS.T.astype(np.float64) @ INPUTS
    hessian = hessian / hessian.diagonal().mean() + 0.01 * np.eye(COLUMNS)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    rest, rounded = weights[:, order].astype(np.float64), np.empty_like(weights)
    for i, column in enumerate(order):
        scale, zero = (a[:, column // grid.encoding.block] for a in (grid.scales, grid.zeros))
        rounded[:, column] = (np.clip(np.rint(rest[:, i] / scale) + zero, 0, 15) - zero) * scale
        rest[:, i:] -= np.outer((rest[:, i] - rounded[:, column]) / upper[i, i], upper[i, i:])
    return rounded


@pytest.mark.parametrize("encoding", [INT4, Integer(4, 64, symmetric=False)])
def test_it_is_the_papers_algorithm_and_beats_plain_rounding(encoding):
    statistics = Statistics.of(INPUTS)
    ours = gptq(WEIGHTS, encoding, statistics)
    # One tie that fp32 breaks the other way changes the rest of its row.
    same_rows = (ours.decode() == as_in_the_paper(WEIGHTS, ours, statistics)).all(1)
    assert same_rows.mean() > 0.7

    def loss(blocks):
        return np.square(INPUTS @ (blocks.decode() - WEIGHTS).T).mean()

    assert loss(ours) < 0.1 * loss(search(WEIGHTS, encoding))


@pytest.mark.parametrize("inputs", [np.zeros((5, COLUMNS), np.float32), INPUTS[:1]])
def test_inputs_that_say_next_to_nothing_do_no_harm(inputs):
    error = gptq(WEIGHTS, INT4, Statistics.of(inputs)).decode() - WEIGHTS
    assert error.std() < 0.1


def test_shrinkage_keeps_few_samples_from_misleading_it():
    inputs = INPUTS + 2 * np.random.default_rng(1).standard_normal(INPUTS.shape, np.float32)
    errors = (
        gptq(WEIGHTS, INT4, Statistics.of(inputs[:400], s)).decode() - WEIGHTS for s in (0, 2)
    )
    plain, shrunk = (np.square(inputs[400:] @ error.T).mean() for error in errors)
    assert shrunk < 0.8 * plain
