from torch import Tensor

from model.config import ModelConfig
from model.weights import Slice, Weights
from ops.norm import add_norm


class AddNorm:
    """Adds a block's output to the residual stream, in place, and returns the stream's RMS norm."""

    def __init__(self, weights: Weights, name: str, config: ModelConfig) -> None:
        self._weight = weights.declare(Slice(f"{name}.weight", (config.hidden_size,)))
        self._eps = config.norm_eps

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return add_norm(residual, update, self._weight, self._eps)
