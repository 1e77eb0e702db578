"""The core refuses what does not fit, whatever the Python above it has let through."""

import numpy as np
import pytest

from finback import _core, machine
from finback.runners.activations import Buffer, Form
from finback.runners.base import NO_INTS, Sampling
from finback.runners.sampler import _settings

ROWS = 4
_borrowed = []


def kept(thing):
    _borrowed.append(thing)
    return thing


def act(width=64, *, rows=ROWS, floats=True, blocks=True):
    return kept(Buffer(Form(width, floats, blocks), rows)).activation


def ones(count):
    return kept(np.ones(count, np.float32))


def matrix(panels=2, blocks=2, parts=1):
    return _core.Matrix(kept(np.zeros((panels, blocks, 576), np.uint8)), _core.Format.int4, parts)


def product(plan, x=None, out=None, residual=None, begins=None, ends=None):
    projection = _core.Projection(matrix(), None, residual, out or act(), begins)
    plan.matmul(x or act(), ends, [projection], None)


def split_norm(width=64, rows=ROWS):
    return _core.SplitNorm(ones(width), width, 1e-6, act(width), act(32, rows=rows))


def attention(plan, heads=2, kv_heads=1, size=32, q=None, numbers=64, **more):
    cache = kept(np.zeros((1, 32 * numbers * 2), np.uint8)), _core.CacheType.fp16
    plan.attention(
        *cache, heads, kv_heads, size, q or act(), act(), act(), act(), 1.0, act(), size, **more
    )


def experts(plan, groups=1, chosen=1, biases=()):
    each = [(matrix(), matrix(), matrix())] * 2
    plan.experts(
        act(), act(), ones(2), groups, 1, chosen, 1.0, True, False, each, act(), act(), biases, None
    )


def tree(plan, positions=(0, 1, 2), parents=(0, 0, 1), tables=((0,),)):
    def ints(*lists):
        return [np.array(each, np.int32) for each in lists]

    plan.run(*ints([0] * 3, positions, [0, 3]), ints(*tables), *ints([0, 1], [1], parents))


def sampler(logits=None, vocabulary=64):
    return _core.Sampler(
        _core.Pool(2), machine.instruction_set(), logits or act(), vocabulary, None
    )


def draw(history=NO_INTS, mask=NO_INTS, parent=-1, **settings):
    return (
        _settings(Sampling(**settings)),
        0,
        np.array(history, np.int32),
        0,
        NO_INTS,
        mask,
        parent,
        0,
    )


@pytest.fixture
def plan():
    return _core.Plan(_core.Pool(2), machine.instruction_set(), ROWS)


def test_these_steps_run_where_all_fits(plan):
    norm = split_norm()
    product(plan, residual=act(), begins=norm)
    product(plan, ends=norm)
    attention(plan)
    experts(plan)
    plan.norm(act(), ones(32), 2, 1e-6, act())
    plan.per_head(act(), 32, 32, matrix(2, 1), 2, 32, act())
    tree(plan)
    attention(plan, window=4, group=1)
    tree(plan, [0, 1, 1], [0, 0, 0], tables=([0], [0]))
    plan.move(0, [(2, 1)])
    assert sampler().sample([draw()])[0][0] == 0


FAULTS = {
    "no threads": lambda _: _core.Pool(0),
    "no rows": lambda _: _core.Plan(_core.Pool(1), "portable", 0),
    "no width": lambda _: _core.Activation(0, None, None),
    "an empty matrix": lambda _: matrix(0),
    "half a pair of tiles": lambda _: matrix(2, 3, parts=2),
    "a short input": lambda plan: product(plan, x=act(rows=1)),
    "a short output": lambda plan: product(plan, out=act(rows=1, floats=False)),
    "a short residual": lambda plan: product(plan, residual=act(rows=1)),
    "a residual without floats": lambda plan: product(plan, residual=act(floats=False)),
    "an input without blocks": lambda plan: product(plan, x=act(blocks=False)),
    "a wider input": lambda plan: product(plan, x=act(96)),
    "a narrower norm": lambda plan: product(plan, begins=split_norm(32)),
    "a norm with few lengths": lambda plan: product(plan, ends=split_norm(rows=1)),
    "a norm without floats": lambda plan: plan.norm(act(floats=False), ones(64), 1, 0, act()),
    "groups that wrap": lambda plan: plan.norm(act(), ones(64), 1 << 26, 0, act()),
    "a negative width": lambda plan: plan.concat(act(), -32, act(), 64, act()),
    "too many angles": lambda plan: plan.angles(ones(33), 1, act()),
    "too many heads": lambda plan: attention(plan, heads=3),
    "no heads": lambda plan: attention(plan, heads=0),
    "an odd head": lambda plan: attention(plan, size=31),
    "heads that wrap": lambda plan: attention(plan, kv_heads=(1 << 26) + 1),
    "small pages": lambda plan: attention(plan, numbers=32),
    "short queries": lambda plan: attention(plan, q=act(rows=1)),
    "a negative stride": lambda plan: plan.per_head(act(), -32, -32, matrix(2, 1), 2, 32, act()),
    "too few sinks": lambda plan: attention(plan, sinks=ones(1)),
    "a negative window": lambda plan: attention(plan, window=-1),
    "a negative group": lambda plan: attention(plan, group=-1),
    "a slot outside group 1": lambda plan: (attention(plan, group=1), plan.move(1, [(0, 32)])),
    "a move in no group": lambda plan: (attention(plan), plan.move(1, [(0, 1)])),
    "a group without a page table": lambda plan: (attention(plan, group=1), tree(plan)),
    "a short page table": lambda plan: (attention(plan, group=1), tree(plan, tables=([0], []))),
    "a page outside group 1": lambda plan: (
        attention(plan, group=1),
        tree(plan, tables=([0], [1])),
    ),
    "short biases": lambda plan: experts(plan, biases=[(ones(1),) * 3] * 2),
    "one expert's biases": lambda plan: experts(plan, biases=[(ones(32),) * 3]),
    "no groups": lambda plan: experts(plan, groups=0),
    "too many experts chosen": lambda plan: experts(plan, chosen=3),
    "a wider vocabulary": lambda _: sampler(vocabulary=65),
    "logits without floats": lambda _: sampler(act(floats=False)),
    "too many draws": lambda _: sampler().sample([draw()] * (ROWS + 1)),
    "a history outside": lambda _: sampler().sample([draw([64])]),
    "a bias outside": lambda _: sampler().sample([draw(logit_bias=((-1, 1.0),))]),
    "a draft of itself": lambda _: sampler().sample([draw(parent=0)]),
    "a slot outside": lambda plan: (attention(plan), plan.move(0, [(0, 32)])),
    "a later parent": lambda plan: tree(plan, [0, 2, 1], [0, 2, 0]),
    "a position off its parent's": lambda plan: tree(plan, [0, 1, 2], [0, 0, 0]),
    "a short mask": lambda _: sampler().sample([draw(mask=np.ones(1, np.int32))]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_does_not_fit_is_refused(plan, fault):
    with pytest.raises(ValueError):
        FAULTS[fault](plan)


def test_no_settings_draw_a_token_outside_the_vocabulary():
    random = np.random.default_rng(0)
    odd = [0, 1, -1, 0.5, 1e-5, 1e-40, 3e38, np.inf, -np.inf, np.nan]
    names = [
        "temperature",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ]
    logits = Buffer(Form(3008, True, False), 1)
    logits.rows[:] = random.standard_normal(3008)
    drawing, drawn = sampler(logits.activation, 3001), set()
    for _ in range(3000):
        settings = {name: float(random.choice(odd)) for name in random.choice(names, 3)}
        settings |= {"top_k": int(random.choice([0, -1, 5, 1 << 30]))}
        settings |= {"logprobs": int(random.choice([-1, 0, 70]))}
        bias = ((int(random.integers(3008)), float(random.choice(odd))),)
        history = random.integers(3008, size=random.choice([0, 5000]))
        drawn.add(drawing.sample([draw(history, logit_bias=bias, **settings)])[0][0])
    assert len(drawn) > 50
    assert drawn <= {*range(3001), _core.NOT_FINITE, _core.NOTHING_ALLOWED}
