"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from model.variant import Mixture, Variant
from ops.routing import Routing


def describe_qwen2(source: Any) -> Variant:
    return Variant(has_qkv_bias=True, may_slide=True)


def describe_qwen3(source: Any) -> Variant:
    has_bias = source.attention_bias
    return Variant(has_bias, has_bias, has_head_norms=True, may_slide=True)


def describe_qwen3_moe(source: Any) -> Variant:
    step = source.decoder_sparse_step
    layers = frozenset(range(step - 1, source.num_hidden_layers, step)) - {*source.mlp_only_layers}
    routing = Routing(source.num_experts_per_tok, normalizes=source.norm_topk_prob)
    mixture = Mixture(layers, source.num_experts, source.moe_intermediate_size, routing)
    return describe_qwen3(source)._replace(mixture=mixture)
