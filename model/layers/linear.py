"""Linear layers, split among the ranks by their outputs or by their inputs."""

from typing import NamedTuple

from torch import Tensor

from model.sharding import Shard
from model.weights import Slice, Weights
from ops.linear import gated_linear, linear


class Projection(NamedTuple):
    name: str
    num_outputs: int
    share: range  # of the outputs


class OutputSplitLinear:
    """Several projections of one input, as one product. Each rank has some of their outputs."""

    def __init__(
        self, weights: Weights, projections: list[Projection], num_inputs: int, has_bias: bool
    ) -> None:
        self.weight = weights.declare_matrix(
            *(Slice(f"{name}.weight", (size, num_inputs), own) for name, size, own in projections)
        )
        biases = [Slice(f"{name}.bias", (size,), own) for name, size, own in projections]
        self.bias = weights.declare(*biases) if has_bias else None
        self._is_invariant = weights.is_invariant

    def __call__(self, hidden: Tensor) -> Tensor:
        """[num_parts, num_tokens, num_outputs]; see `linear`."""
        return linear(hidden, self.weight, self.bias, True, self._is_invariant)

    def gated(self, hidden: Tensor) -> Tensor:
        """silu(first projection) * second projection."""
        return gated_linear(hidden, self.weight, self.bias, self._is_invariant)


class InputSplitLinear:
    """Each rank has some of the inputs, so the ranks' results are summed."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        share: range,
        has_bias: bool,
        shard: Shard,
    ) -> None:
        self.weight = weights.declare_matrix(Slice(f"{name}.weight", shape, columns=share))
        # The sum must have the bias once. The other ranks declare it too, but none of its rows.
        rows = range(shape[0] if shard.rank == 0 else 0)
        bias = weights.declare(Slice(f"{name}.bias", shape[:1], rows)) if has_bias else None
        self.bias = bias if rows else None
        self._shard, self._is_invariant = shard, weights.is_invariant

    def __call__(self, hidden: Tensor) -> Tensor:
        """[num_parts, num_tokens, num_outputs]; see `linear`."""
        return self._shard.all_reduce(self.own_parts(hidden, may_split=self._shard.size == 1))

    def own_parts(self, hidden: Tensor, may_split: bool = True) -> Tensor:
        return linear(hidden, self.weight, self.bias, may_split, self._is_invariant)


class WholeLinear:
    """A draft's input projection, which every rank holds whole.

    It is in the model's dtype, since quantizers leave it alone without saying so in config.json.
    """

    def __init__(self, weights: Weights, name: str, shape: tuple[int, int], has_bias: bool) -> None:
        self.weight = weights.declare(Slice(f"{name}.weight", shape))
        self.bias = weights.declare(Slice(f"{name}.bias", shape[:1])) if has_bias else None

    def __call__(self, hidden: Tensor) -> Tensor:
        """Contiguous [num_tokens, num_inputs] to [num_tokens, num_outputs], in the same dtype."""
        return linear(hidden, self.weight, self.bias, may_split=False)[0]
