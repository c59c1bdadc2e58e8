from torch import Tensor

from model.config import ModelConfig
from model.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from model.sharding import Shard
from model.weights import Weights


class GatedMlp:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, weights: Weights, name: str, config: ModelConfig, shard: Shard) -> None:
        size, has_bias = config.mlp_size, config.variant.has_mlp_bias
        share = shard.split(size, weights.alignment)[shard.rank]
        both = [Projection(f"{name}.{half}_proj", size, share) for half in ("gate", "up")]
        self._gate_up = OutputSplitLinear(weights, both, config.hidden_size, has_bias)
        shape = config.hidden_size, size
        self._down = InputSplitLinear(weights, f"{name}.down_proj", shape, share, has_bias, shard)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(self._gate_up.gated(hidden))
