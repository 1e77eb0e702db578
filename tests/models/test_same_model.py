"""A model runs as its makers meant, whichever file it comes from, or not at all."""

import numpy as np
import pytest
from support import gguf_files, tiny
from support.gguf_files import Type

from finback import LLM, InputError


@pytest.mark.parametrize(("marker", "gain"), [("<｜Assistant｜>", 1.0), ("<|assistant|>", 1.1386)])
def test_yarn_in_a_qwen3_gguf_has_deepseeks_gain_only_with_deepseeks_tokens(
    tiny_model, tmp_path, marker, gain
):
    folder = tiny.copy(tiny_model("qwen3-even"), tmp_path / "model")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    tiny.edit_json(
        folder / "config.json",
        rope_parameters=yarn | {"rope_theta": 1e6},
        max_position_embeddings=131072,
    )
    text = (file := folder / "tokenizer.json").read_text(encoding="utf-8")
    file.write_text(text.replace("<｜Assistant｜>", marker), encoding="utf-8")
    gguf = gguf_files.write(folder, tmp_path / "model.gguf", Type.F16)
    assert LLM(gguf, lazy=True).config.rope.gain == pytest.approx(gain, abs=1e-4)


def test_only_a_thinking_model_takes_longropes_whole_context_by_default(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("phi4-mini"), tmp_path / "model")
    found = []
    for opening in ("Your name is Phi, an AI math expert.", "Hello."):
        template = opening + "{% for m in messages %}{{ m.content }}{% endfor %}"
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
        found.append(((llm := LLM(folder, lazy=True)).context, llm.config.use_long_factor))
    assert found == [(1024, True), (320, False)]


@pytest.mark.parametrize(
    ("tensor", "value", "runs"),
    [
        ("model.layers.1.self_attn.q_norm.weight", 1, False),
        ("model.layers.0.mlp.up_proj.bias", 1, False),
        ("model.layers.0.mlp.up_proj.bias", 0, True),
        ("model.layers.0.self_attn.k_scale", 1, True),
        ("visual.layers.0.weight", 1, True),
    ],
)
def test_a_layer_with_a_tensor_that_is_never_read_is_another_architecture(
    folder, tensor, value, runs
):
    tiny.edit_weights(folder, lambda all: all.update({tensor: np.full(16, value, np.float32)}))
    if runs:
        assert np.isfinite(LLM(folder).logits([1, 2])).all()
    else:
        with pytest.raises(InputError, match=f"{tensor}.*another architecture"):
            LLM(folder)
