import numpy as np
import pytest

from finback import InputError
from finback.formats.schemes import read_scheme
from finback.formats.sidecars import read_generation
from finback.formats.source import Folder
from finback.graph.ops import Attention
from finback.hub.catalog import CATALOG
from finback.models.registry import parse_config

BASE = CATALOG["r1-1.5b"].config
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def read(**changes):
    return parse_config(BASE | changes, "config.json")


def model(config):
    return config.graph(), config.context


@pytest.mark.parametrize(
    "scaling",
    [
        CATALOG["r1-8b"].config["rope_scaling"],
        {"rope_type": "linear", "factor": 3.0},
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_is_that_of_transformers(scaling):
    from transformers import Qwen2Config
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

    settings = {"rope_scaling": dict(scaling), "rope_theta": 1e6}
    rope = read(**settings).rope
    theirs = Qwen2RotaryEmbedding(Qwen2Config(**BASE | settings))
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq, rtol=2e-6)
    assert rope.gain == pytest.approx(theirs.attention_scaling)


def test_every_spelling_of_rope_gives_the_same_model():
    older = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}
    top_level = model(read(rope_theta=1e6, rope_scaling=YARN))
    assert top_level == model(read(rope_theta=1000000, rope_scaling=older))
    assert top_level == model(read(rope_parameters=YARN | {"rope_theta": 1e6}, rope_scaling=None))
    assert top_level == model(read(rope_parameters={"rope_theta": 1e6}, rope_scaling=YARN))
    assert top_level != model(read(rope_scaling=YARN))


def test_attn_factor_cancels_the_gain_of_yarn():
    rope = parse_config(CATALOG["r1-0528-8b"].config, "").rope
    assert rope.gain == pytest.approx(1)
    slowed = np.array(read(rope_theta=1e6).rope.frequencies) / rope.frequencies
    assert slowed[23] == pytest.approx(1) and slowed[24] > 1.01
    assert slowed[40] == pytest.approx(4) and slowed[39] < 3.9


def test_a_window_counts_only_if_it_is_used():
    window = {"sliding_window": 4096, "max_window_layers": 21}
    assert model(read(**window, use_sliding_window=False)) == model(read())
    sliding = read(**window, use_sliding_window=True)
    assert [node.window for node in sliding.graph().of_kind(Attention)] == [0] * 21 + [4096] * 7
    assert sliding.context == read().context


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "1536"}, 'hidden_size should be a valid integer, not "1536"'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 0}, "num_hidden_layers should be greater than 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers should be a valid integer"),
        ({"num_key_value_heads": 5}, "num_key_value_heads must divide"),
        ({"rope_scaling": "yarn"}, "rope_scaling should be an object"),
        ({"rope_scaling": YARN | {"stretch": 2}}, "rope_scaling has 'stretch', which is no"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope_scaling.rope_type .*dynamic"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling lacks long_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor .* not 0.5"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling lacks factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor .* not 0.5"),
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act should be 'silu' .*gelu"),
    ],
)
def test_a_bad_field_is_named_with_its_file(changes, message):
    with pytest.raises(InputError, match=f"config.json: {message}"):
        read(**changes)


@pytest.mark.parametrize(
    ("text", "temperature"),
    [
        ("{}", None),
        ('{"do_sample": true}', 1),
        ('{"do_sample": true, "temperature": 0.7}', 0.7),
        ('{"do_sample": false, "temperature": 0.7}', 0),
    ],
)
def test_do_sample_decides_the_default_temperature(tmp_path, text, temperature):
    (tmp_path / "generation_config.json").write_text(text, encoding="utf-8")
    (tmp_path / "config.json").write_text('{"eos_token_id": [4, 5]}', encoding="utf-8")
    generation = read_generation(Folder(tmp_path))
    assert generation.sampling.temperature == temperature
    assert generation.stop_tokens == {4, 5}


def test_an_unknown_quantisation_is_named():
    with pytest.raises(InputError, match=r"config\.json: quantization_config .* 'bitsandbytes'"):
        read_scheme({"quantization_config": {"quant_method": "bitsandbytes"}}, "config.json")
