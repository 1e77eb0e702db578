"""Hypothesis strategies that damage a valid file, and the check of how a reader responds."""

import copy
import json
from contextlib import contextmanager

from google.protobuf.message import Message
from hypothesis import strategies as st

from finback import FinbackError

ABSENT = object()
NUMBERS = [0, 1, -1, 3, 0.5, 1e-300, 1e300, 2**31, 2**63, 10**400, float("nan")]
VALUES = [ABSENT, None, True, *NUMBERS, "", "x", "%s", "\0", "\ud800", [], [1], ["x"], {}, {"x": 1}]
_IN_A_GRAPH = {
    int: [0, -1, 2, 99, 2**31 - 1],
    float: [0.0, -1.0, float("nan")],
    str: ["x", "-1", "logits"],
    bytes: [b"\xff"],
}


def places(document, within=(), most=60):
    """Lists the path to each value of a JSON document, skipping the tail of a long container."""
    if isinstance(document, dict | list):
        for key in list(document if isinstance(document, dict) else range(len(document)))[:most]:
            yield (*within, key)
            yield from places(document[key], (*within, key), most)


def changed(document, place, value):
    document = owner = copy.deepcopy(document)
    for key in place[:-1]:
        owner = owner[key]
    if value is ABSENT:
        del owner[place[-1]]
    else:
        owner[place[-1]] = value
    return document


def one_value(document, most=60):
    """The document as JSON, with one value changed or taken out."""
    place, value = st.sampled_from(list(places(document, most=most))), st.sampled_from(VALUES)
    return st.builds(lambda *change: json.dumps(changed(document, *change)).encode(), place, value)


def some_bytes(data):
    """A strategy for the file cut short, or with a few bytes replaced, added or dropped."""

    def edit(at, dropped, added):
        return data[:at] + added + data[at + dropped :]

    at, dropped = st.integers(0, len(data)), st.sampled_from([0, 1, 1, 4, len(data)])
    return st.builds(edit, at, dropped, st.binary(max_size=4))


def json_file(data, most=60):
    return st.one_of(one_value(json.loads(data), most), some_bytes(data))


def graph_changes(message, within=()):
    """Lists as (path, value) each way to change one value of a protobuf or drop one item."""
    for field, held in message.ListFields():
        if field.name == "raw_data":
            yield (*within, field.name), held[:-1]
            continue
        single = isinstance(held, int | float | str | bytes | Message)
        for key, value in [((), held)] if single else [((i,), v) for i, v in enumerate(held)]:
            path = (*within, field.name, *key)
            yield path, ABSENT
            if isinstance(value, Message):
                yield from graph_changes(value, path)
            elif not field.enum_type:
                yield from ((path, other) for other in _IN_A_GRAPH[type(value)])


def changed_graph(model, path, value):
    model = owner = copy.deepcopy(model)
    for key in path[:-1]:
        owner = owner[key] if isinstance(key, int) else getattr(owner, key)
    if isinstance(last := path[-1], int):
        if value is ABSENT:
            del owner[last]
        else:
            owner[last] = value
    elif value is ABSENT:
        owner.ClearField(last)
    else:
        setattr(owner, last, value)
    return model.SerializeToString()


@contextmanager
def holding(path, data):
    before = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(before)


@contextmanager
def works_or_names(*culprits):
    """Any failure must be Finback's own, and say where the fault is."""
    try:
        yield
    except FinbackError as error:
        assert any(str(culprit) in str(error) for culprit in culprits), error
        assert "report" not in str(error)
