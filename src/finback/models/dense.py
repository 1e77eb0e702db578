"""Llama, Qwen2, Qwen3 and SmolLM3: one decoder, which differs in its biases, norms and rope."""

from finback.checkpoint.config import ModelConfig
from finback.models.graph import Builder, Graph, Value

EMBEDDING = "model.embed_tokens"


def build(config: ModelConfig) -> Graph:
    g = Builder()
    x = g.embed(EMBEDDING, config.vocab_size, config.hidden_size)
    for index in range(config.layers):
        x = _layer(g, config, index, x)
    x = g.norm("model.norm", x, config.norm_epsilon)
    tied_to = EMBEDDING if config.tied_embeddings else None
    return g.finish(logits=g.linear("lm_head", x, config.vocab_size, tied_to=tied_to))


def _layer(g: Builder, config: ModelConfig, index: int, x: Value) -> Value:
    layer = f"model.layers.{index}"

    def linear(name: str, x: Value, width: int) -> Value:
        return g.linear(f"{layer}.{name}", x, width, bias=name.split(".")[-1] in config.biased)

    def norm(name: str, x: Value, size: int | None = None) -> Value:
        return g.norm(f"{layer}.{name}", x, config.norm_epsilon, size)

    size = config.head_size
    h = norm("input_layernorm", x)
    q = linear("self_attn.q_proj", h, config.heads * size)
    k = linear("self_attn.k_proj", h, config.kv_heads * size)
    v = linear("self_attn.v_proj", h, config.kv_heads * size)
    if config.head_norms:
        q, k = norm("self_attn.q_norm", q, size), norm("self_attn.k_norm", k, size)
    rope = config.rope.switched_off() if index in config.no_rope_layers else config.rope
    h = g.attention(f"{layer}.self_attn", q, k, v, size, rope)
    x = g.add(f"{layer}.attended", x, linear("self_attn.o_proj", h, x.width))

    h = norm("post_attention_layernorm", x)
    return g.add(
        layer, x, g.mlp(f"{layer}.mlp", h, config.mlp_size, bias="up_proj" in config.biased)
    )
