"""DeepSeek-V3 and R1: latent attention, and experts after the first few layers."""

import math
from typing import Any

from model.errors import ModelError
from model.variant import Latent, Mixture, Variant
from ops.routing import Routing

# The publisher's code has other branches for these fields. None of its V3 checkpoints takes them.
FIXED_FIELDS = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "attention_bias": False,
}


def describe(source: Any) -> Variant:
    for name, only in FIXED_FIELDS.items():
        if (value := getattr(source, name, only)) != only:
            raise ModelError(f"{name} {value!r} is not supported; only {only!r} is")
    latent = Latent(
        query_rank=source.q_lora_rank or 0,
        latent_dim=source.kv_lora_rank,
        content_dim=source.qk_nope_head_dim,
        rotary_dim=source.qk_rope_head_dim,
        value_dim=source.v_head_dim,
        is_interleaved=bool(source.rope_interleave),
        scale=_yarn_gain(source.rope_parameters) ** 2 / math.sqrt(source.qk_head_dim),
    )
    routing = Routing(
        top_k=source.num_experts_per_tok,
        normalizes=bool(source.norm_topk_prob),
        is_sigmoid=True,
        gain=source.routed_scaling_factor,
        num_groups=source.n_group or 1,
        top_groups=source.topk_group or 1,
    )
    mixture = Mixture(
        layers=frozenset(range(source.first_k_dense_replace or 0, source.num_hidden_layers)),
        num_experts=source.n_routed_experts,
        width=source.moe_intermediate_size,
        routing=routing,
        has_routing_bias=True,
        shared_width=source.n_shared_experts * source.moe_intermediate_size,
    )
    return Variant(latent=latent, mixture=mixture)


def _yarn_gain(rope: dict[str, Any]) -> float:
    """On whole queries and keys. The rotation table has what the rotary parts get beyond it."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * float(rope["mscale_all_dim"]) * math.log(max(rope["factor"], 1))
