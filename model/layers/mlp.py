from typing import NamedTuple

from torch import Tensor

from model.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from model.sharding import Shard
from model.weights import Weights


class MlpNames(NamedTuple):
    """Of the three matrices. Mixtral's are ("w1", "w3", "w2")."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


USUAL_NAMES = MlpNames()


class MlpLayout(NamedTuple):
    hidden_size: int
    width: int
    has_bias: bool = False
    names: MlpNames = USUAL_NAMES


class GatedMlp:
    """down(silu(gate(x)) * up(x))"""

    def __init__(self, weights: Weights, name: str, layout: MlpLayout, shard: Shard) -> None:
        size, width, has_bias, (gate, up, down) = layout
        share = shard.split(width, weights.alignment)[shard.rank]
        both = [Projection(f"{name}.{half}", width, share) for half in (gate, up)]
        self._gate_up = OutputSplitLinear(weights, both, size, has_bias)
        shape = size, width
        self._down = InputSplitLinear(weights, f"{name}.{down}", shape, share, has_bias, shard)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(self._gate_up.gated(hidden))

    def own_parts(self, hidden: Tensor) -> Tensor:
        """For a caller that adds to them before it sums over the ranks."""
        return self._down.own_parts(self._gate_up.gated(hidden))
