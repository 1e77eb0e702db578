"""Recovers a config and weights from the ONNX graph of a Llama-like decoder.

This is called lifting, and a lifted model runs on Finback's own runners. The graph is walked from
the logits back to the tokens, by its edges and never by node names. Any node that is not recognised
stops the walk, and the graph then runs in ONNX Runtime instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from finback.formats.base import Weight
from finback.formats.onnx import operators
from finback.formats.onnx.attention import Attention, AttentionReader
from finback.formats.onnx.graph_file import GraphFile
from finback.formats.onnx.operators import Norm, Projection
from finback.formats.onnx.prober import Prober
from finback.formats.onnx.walker import NotLiftable, Walker, require

T = TypeVar("T")

_CACHE = ("past_key_names", "past_value_names", "present_key_names", "present_value_names")


@dataclass(frozen=True)
class _Layer:
    attention: Attention
    parts: Mapping[str, Norm | Projection]  # by their Hugging Face names


def lift(file: GraphFile, names: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Weight]]:
    try:
        return _lift(Walker(file), names)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise NotLiftable(f"the graph is malformed: {error!r}") from None


def _lift(walker: Walker, names: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Weight]]:
    prober = Prober(walker, names["input_ids"], names["attention_mask"], names["position_ids"])
    attention = AttentionReader(walker, prober)
    head, final = _head(walker, names["logits"])
    layers: list[_Layer] = []
    norm = final
    while len(norm.terms) == 2:
        require(len(layers) < len(walker.file.inputs), "there are more layers than caches")
        layer, norm = _layer(walker, attention, norm)
        layers.insert(0, layer)
    tokens, table = operators.embedding(walker, norm.total)
    require(tokens == names["input_ids"], "the embedding does not read the tokens")
    walker.finish()

    caches = [layer.attention.cache for layer in layers]
    expected = [tuple(names[key] % i for key in _CACHE) for i in range(len(layers))]
    require(caches == expected, "the caches are wired across layers")

    parts: dict[str, Norm | Projection] = {"lm_head": head, "model.norm": final}
    for index, layer in enumerate(layers):
        parts |= {f"model.layers.{index}.{name}": part for name, part in layer.parts.items()}
    weights = {f"{name}.weight": part.weight for name, part in parts.items()}
    weights |= {
        f"{n}.bias": p.bias for n, p in parts.items() if isinstance(p, Projection) and p.bias
    }
    epsilon = _same([part.epsilon for part in parts.values() if isinstance(part, Norm)], "epsilon")
    return _config(layers, table, epsilon), weights | {"model.embed_tokens.weight": table}


def _head(walker: Walker, logits: str) -> tuple[Projection, Norm]:
    if walker.kind(logits) == "Cast":
        [logits], _, _ = walker.take(logits, "Cast", 1, to=[1])
    head = operators.projection(walker, logits)
    require(head.bias is None, "the output layer has a bias")
    x = head.x
    if walker.kind(x) == "Unsqueeze":  # logits for the last position only
        last, axes = walker.take(x, "Unsqueeze", 2)[0]
        (x, index), form, _ = walker.take(last, "Gather", 2, axis=[1])
        picked = (walker.constant(index).tolist(), walker.constant(axes).tolist(), form)
        require(picked == (-1, [1], {"axis": 1}), "the output layer reads another position")
    return head, operators.norm(walker, x)


def _layer(walker: Walker, attention: AttentionReader, following: Norm) -> tuple[_Layer, Norm]:
    """Recognises one decoder layer, and returns it with its input norm.

    `following` is the norm that comes after the layer.
    """
    residual, branch = following.terms
    down = operators.projection(walker, branch)
    silu, up_value = _factors(walker, down.x, "Mul")
    sigmoid, gate_value = _factors(walker, silu, "Sigmoid")
    require(walker.take(sigmoid, "Sigmoid", 1)[0] == [gate_value], f"{silu} is not SiLU")
    gate, up = operators.projection(walker, gate_value), operators.projection(walker, up_value)
    middle = operators.norm(walker, _same([gate.x, up.x], "input of an MLP"))
    require(len(middle.terms) == 2 and middle.total == residual, f"{residual} is not the residual")

    residual, branch = middle.terms
    output = operators.projection(walker, branch)
    attended = attention.read(output.x, output.weight.shape[1])
    first = operators.norm(walker, _same([p.x for p in attended.projections], "input of attention"))
    require(first.total == residual, f"{residual} is not the residual")

    parts: dict[str, Norm | Projection] = {
        "input_layernorm": first,
        "post_attention_layernorm": middle,
    }
    parts |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down}
    projections = (*attended.projections, output)
    parts |= zip((f"self_attn.{n}_proj" for n in "qkvo"), projections, strict=True)
    parts |= zip(("self_attn.q_norm", "self_attn.k_norm"), attended.head_norms, strict=False)
    return _Layer(attended, parts), first


def _factors(walker: Walker, value: str, kind: str) -> list[str]:
    """Returns the two inputs of the Mul node that outputs `value`.

    An input that comes from a node whose op_type is `kind` is listed first.
    """
    return sorted(walker.take(value, "Mul", 2)[0], key=lambda name: walker.kind(name) != kind)


def _config(layers: list[_Layer], table: Weight, epsilon: float) -> dict[str, Any]:
    def outline(layer: _Layer) -> object:
        shapes = {
            n: (p.weight.shape, isinstance(p, Projection) and bool(p.bias))
            for n, p in layer.parts.items()
        }
        return shapes, layer.attention.heads

    _same([outline(layer) for layer in layers], "shape of a layer")
    parts, attended = layers[0].parts, layers[0].attention
    with_rope = [layer.attention for layer in layers if layer.attention.tables]
    tables = _same([each.tables for each in with_rope], "RoPE")
    assert tables
    # Length inputs are verified only in layers with RoPE, so the others must use the same inputs.
    checked = {each.lengths for each in with_rope}
    require(all(layer.attention.lengths in checked for layer in layers), "layers differ in length")
    has_rope = [int(bool(layer.attention.tables)) for layer in layers]
    biased = {n.split(".")[1] for n, p in parts.items() if isinstance(p, Projection) and p.bias}
    width, kv_width = (parts[f"self_attn.{n}_proj"].weight.shape[0] for n in "qk")
    size = width // attended.heads
    family = _family(biased, bool(attended.head_norms), all(has_rope))
    windows = [layer.attention.window for layer in layers]
    windows = [window if window < tables.context else 0 for window in windows]
    share = min((tables.rotary_dim + 0.5) / size, 1.0)  # so that int(share * size) is exact
    return _extended(family, share, windows) | {
        **tables.config(),
        "vocab_size": table.shape[0],
        "max_position_embeddings": tables.context,
        "hidden_size": table.shape[1],
        "intermediate_size": parts["mlp.up_proj"].weight.shape[0],
        "num_hidden_layers": len(layers),
        "num_attention_heads": attended.heads,
        "num_key_value_heads": kv_width // size,
        "head_dim": size,
        "rms_norm_eps": epsilon,
        "no_rope_layers": has_rope,
        "tie_word_embeddings": False,
    }


def _family(biased: set[str], head_norms: bool, all_have_rope: bool) -> dict[str, Any]:
    """Returns the config fields of the model family whose layers have the given features.

    The fields are model_type and any bias settings. `biased` names the projections with a bias.
    """
    qkv, mlp = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj", "down_proj"}
    if biased == qkv and all_have_rope and not head_norms:
        return {"model_type": "qwen2"}
    usual = biased - mlp in (set(), {*qkv, "o_proj"}) and biased & mlp in (set(), mlp)
    fits_qwen3 = all_have_rope and not biased & mlp
    require(usual and (fits_qwen3 or not head_norms), "its layers are those of no known family")
    family = "qwen3" if head_norms else "llama" if all_have_rope else "smollm3"
    return {"model_type": family, "attention_bias": qkv <= biased, "mlp_bias": mlp <= biased}


def _extended(family: dict[str, Any], rotary_share: float, windows: list[int]) -> dict[str, Any]:
    """Adds partial RoPE or sliding windows to a config, changing its model_type if necessary."""
    if rotary_share == 1 and not any(windows):
        return family
    window = _same(list(filter(None, windows)) or [0], "window")
    if rotary_share == 1 and family["model_type"] in ("qwen2", "qwen3"):
        kinds = ["sliding_attention" if each else "full_attention" for each in windows]
        return family | {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}
    is_phi = family == {"model_type": "llama", "attention_bias": False, "mlp_bias": False}
    require(is_phi and len(set(windows)) == 1, "no known family has its RoPE and windows")
    return {"model_type": "phi3", "partial_rotary_factor": rotary_share, "sliding_window": window}


def _same(values: list[T], what: str) -> T:
    require(all(value == values[0] for value in values), f"there is more than one {what}")
    return values[0]
