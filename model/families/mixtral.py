"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from model.layers.mlp import MlpNames
from model.variant import Mixture, Variant
from ops.routing import Routing


def describe(source: Any) -> Variant:
    mixture = Mixture(
        layers=frozenset(range(source.num_hidden_layers)),
        num_experts=source.num_local_experts,
        width=source.intermediate_size,
        routing=Routing(source.num_experts_per_tok),
        block_name="block_sparse_moe",
        names=MlpNames(gate="w1", up="w3", down="w2"),
    )
    return Variant(may_slide=True, mixture=mixture)
