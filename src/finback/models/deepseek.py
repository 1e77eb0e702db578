"""DeepSeek-V3 and R1: latent attention, routed experts, and a layer that predicts one further."""

from finback.checkpoint.config import ModelConfig
from finback.checkpoint.deepseek import DeepSeek
from finback.models.dense import EMBEDDING
from finback.models.graph import Builder, Graph, Value

_LATENT_EPSILON = 1e-6  # whatever the config's is


def build(config: ModelConfig, shapes: DeepSeek) -> Graph:
    g = Builder()
    x = g.embed(EMBEDDING, config.vocab_size, config.hidden_size)
    for index in range(config.layers):
        x = _layer(g, config, shapes, index, x)
    return g.finish(logits=_head(g, config, g.norm("model.norm", x, config.norm_epsilon)))


def build_mtp(config: ModelConfig, shapes: DeepSeek) -> Graph:
    """From a position's last hidden state and the next token, the logits of the one after that.

    The checkpoint's second copies of the embedding and the head are not read.
    """
    g, layer = Builder(), f"model.layers.{config.layers}"
    hidden = g.norm(f"{layer}.hnorm", g.input("hidden", config.hidden_size), config.norm_epsilon)
    token = g.embed(EMBEDDING, config.vocab_size, config.hidden_size)
    token = g.norm(f"{layer}.enorm", token, config.norm_epsilon)
    x = g.linear(f"{layer}.eh_proj", g.concat(f"{layer}.pair", token, hidden), config.hidden_size)
    x = _layer(g, config, shapes, config.layers, x)
    x = g.norm(f"{layer}.shared_head.norm", x, config.norm_epsilon)
    return g.finish(logits=_head(g, config, x))


def _layer(g: Builder, config: ModelConfig, shapes: DeepSeek, index: int, x: Value) -> Value:
    layer = f"model.layers.{index}"
    h = g.norm(f"{layer}.input_layernorm", x, config.norm_epsilon)
    x = g.add(f"{layer}.attended", x, _attention(g, config, shapes, f"{layer}.self_attn", h))

    h = g.norm(f"{layer}.post_attention_layernorm", x, config.norm_epsilon)
    if index < shapes.dense_layers:
        return g.add(layer, x, g.mlp(f"{layer}.mlp", h, config.mlp_size))
    shared = g.mlp(f"{layer}.mlp.shared_experts", h, shapes.shared_experts * shapes.expert_size)
    return g.add(layer, x, g.experts(f"{layer}.mlp", h, shared, shapes.routing, shapes.expert_size))


def _attention(g: Builder, config: ModelConfig, shapes: DeepSeek, name: str, x: Value) -> Value:
    latent = shapes.latent
    width = config.heads * (latent.plain_size + latent.rotary_size)
    kv = g.linear(f"{name}.kv_a_proj_with_mqa", x, latent.rank + latent.rotary_size)
    if latent.query_rank:
        q = g.linear(f"{name}.q_a_proj", x, latent.query_rank)
        q = g.linear(f"{name}.q_b_proj", g.norm(f"{name}.q_a_layernorm", q, _LATENT_EPSILON), width)
    else:
        q = g.linear(f"{name}.q_proj", x, width)
    heads = g.latent_attention(name, q, kv, latent, config.rope, _LATENT_EPSILON)
    return g.linear(f"{name}.o_proj", heads, x.width)


def _head(g: Builder, config: ModelConfig, x: Value) -> Value:
    tied_to = EMBEDDING if config.tied_embeddings else None
    return g.linear("lm_head", x, config.vocab_size, tied_to=tied_to)
