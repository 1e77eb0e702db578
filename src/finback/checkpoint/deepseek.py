"""What DeepSeek-V3's config has beyond a dense model's."""

import math
from dataclasses import dataclass

from finback.checkpoint.fields import Fields
from finback.checkpoint.rope import MOST_HEAD_SIZE, read_mscale

_AS_IN_V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Latent:
    """The shapes of multi-head latent attention."""

    query_rank: int | None  # None where queries are not compressed
    rank: int
    plain_size: int  # of a head's query and key, the part without rope
    rotary_size: int
    value_size: int
    scale: float
    interleaved: bool  # rope turns the pairs (2i, 2i + 1)


@dataclass(frozen=True)
class Routing:
    """A token takes the `chosen` experts whose sigmoid plus bias is highest, within the
    `kept_groups` whose two best add up to most. Their weights come from the sigmoid alone."""

    experts: int
    chosen: int
    groups: int
    kept_groups: int
    gain: float
    normalize: bool


@dataclass(frozen=True)
class DeepSeek:
    latent: Latent
    routing: Routing
    expert_size: int
    shared_experts: int
    dense_layers: int  # the first so many have a plain MLP
    predicts_ahead: bool  # whether the config claims an MTP layer


def read_deepseek(config: Fields) -> DeepSeek:
    for key, only in _AS_IN_V3.items():
        if config.get(key, type(only), only) != only:
            raise config.error(key, f"must be {only}, as in DeepSeek-V3")
    if config.get("attention_bias", bool, False):
        raise config.error("attention_bias", "is not supported for latent attention")
    return DeepSeek(
        _read_latent(config),
        _read_routing(config),
        expert_size=config.count("moe_intermediate_size"),
        shared_experts=config.count("n_shared_experts", 1),
        dense_layers=config.get("first_k_dense_replace", int, 3),
        predicts_ahead=config.get("num_nextn_predict_layers", int, 0) > 0,
    )


def _read_latent(config: Fields) -> Latent:
    plain = config.count("qk_nope_head_dim")
    rotary = config.count("qk_rope_head_dim", most=MOST_HEAD_SIZE)
    if rotary % 2:
        raise config.error("qk_rope_head_dim", f"must be even, not {rotary}")
    # YaRN's gain goes into the scale, since only a part of each head passes through rope.
    rope = config.section("rope_scaling" if config.data.get("rope_scaling") else "rope_parameters")
    stretch = math.log(max(rope.get("factor", float, 1.0), 1))
    gain = 0.1 * read_mscale(rope, "mscale_all_dim") * stretch + 1
    return Latent(
        query_rank=config.count("q_lora_rank") if config.data.get("q_lora_rank") else None,
        rank=config.count("kv_lora_rank"),
        plain_size=plain,
        rotary_size=rotary,
        value_size=config.count("v_head_dim"),
        scale=gain**2 / math.sqrt(plain + rotary),
        interleaved=config.get("rope_interleave", bool, True),
    )


def _read_routing(config: Fields) -> Routing:
    experts = config.count("n_routed_experts", most=_MOST_EXPERTS)
    groups = config.count("n_group", 8)
    kept, chosen = config.count("topk_group", 4), config.count("num_experts_per_tok")
    if experts % groups:
        raise config.error("n_group", f"must divide the {experts} experts")
    if kept > groups or chosen > kept * experts // groups:
        raise config.error("topk_group", f"must be at most {groups}, and hold {chosen} experts")
    gain = config.positive("routed_scaling_factor", 2.5)
    return Routing(experts, chosen, groups, kept, gain, config.get("norm_topk_prob", bool, True))
