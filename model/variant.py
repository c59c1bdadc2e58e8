"""The ways in which a family's decoder may differ from Llama's."""

from typing import NamedTuple

from model.layers.mlp import USUAL_NAMES, MlpNames
from ops.routing import Routing


class Latent(NamedTuple):
    """The sizes of latent attention. A query or key head is its content and then a rotary part."""

    query_rank: int  # 0 where queries are not compressed
    latent_dim: int
    content_dim: int
    rotary_dim: int
    value_dim: int
    is_interleaved: bool  # whether the pairs that rotate are neighbours
    scale: float  # of the scores


class Mixture(NamedTuple):
    """The experts that take the place of the MLP in some layers."""

    layers: frozenset[int]
    num_experts: int
    width: int
    routing: Routing
    has_routing_bias: bool = False
    shared_width: int = 0  # of the experts that take every token, together
    block_name: str = "mlp"
    names: MlpNames = USUAL_NAMES


class Variant(NamedTuple):
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_mlp_bias: bool = False
    has_head_norms: bool = False
    may_slide: bool = False  # whether the config's `sliding_window` applies
    latent: Latent | None = None
    mixture: Mixture | None = None
