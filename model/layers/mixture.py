import torch
from torch import Tensor

from model.config import ModelConfig
from model.layers.experts import Experts, SharedExpert
from model.sharding import Shard
from model.weights import Slice, Weights
from ops.routing import choose_experts


class RoutedMlp:
    """A mixture of experts. Every rank has the whole router, and so makes the same choices."""

    def __init__(
        self, weights: Weights, layer_name: str, config: ModelConfig, shard: Shard
    ) -> None:
        mixture = config.variant.mixture
        assert mixture
        name, shape = (
            f"{layer_name}.{mixture.block_name}",
            (mixture.num_experts, config.hidden_size),
        )
        self._router = weights.declare(Slice(f"{name}.gate.weight", shape))
        bias = Slice(f"{name}.gate.e_score_correction_bias", shape[:1])
        self._bias = (
            weights.declare(bias, dtype=torch.float32) if mixture.has_routing_bias else None
        )
        self._routing, self._is_invariant = mixture.routing, weights.is_invariant
        shared = SharedExpert(f"{name}.shared_experts", mixture.shared_width)
        self._experts = Experts(
            weights,
            f"{name}.experts",
            shard,
            hidden_size=config.hidden_size,
            width=mixture.width,
            num_experts=mixture.num_experts,
            ep_size=config.ep_size,
            names=mixture.names,
            shared=shared if shared.width else None,
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        choices, gains = choose_experts(
            hidden, self._router, self._bias, self._routing, self._is_invariant
        )
        return self._experts(hidden, choices, gains)
