import copy
import dataclasses
import pickle

import numpy as np
import pytest

from finback import InputError, SamplingParams
from finback.options import LoadOptions


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "0.6"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("stop", ""),
        ("stop", ["a", 3]),
        ("logit_bias", {"5": 1}),
        ("logit_bias", {5: 1000}),
        ("stop_token_ids", [-1]),
        ("think", "no"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(name, value):
    with pytest.raises(InputError, match=name) as caught:
        SamplingParams(**{name: value})
    assert repr(value) in str(caught.value)


def test_none_means_the_default():
    assert SamplingParams(think=None, presence_penalty=None) == SamplingParams()
    assert LoadOptions(device=None).device == "auto"


def test_numpy_numbers_are_numbers():
    assert SamplingParams(max_tokens=np.int64(3), top_p=np.float32(0.5)).max_tokens == 3


def test_a_copy_keeps_what_the_user_chose():
    params = SamplingParams(think="show", seed=1)
    for copied in (pickle.loads(pickle.dumps(params)), copy.deepcopy(params), params.updated()):
        assert copied == params and copied.chosen() == {"think": "show", "seed": 1}
    assert SamplingParams(**vars(params)) == params
    assert dataclasses.replace(SamplingParams(), seed=1).chosen() == {"seed": 1}
