"""The experts of a mixture. The router that chooses among them is the family's own."""

from typing import NamedTuple

from torch import Tensor

from model.layers.linear import OutputSplitLinear, Projection
from model.sharding import Shard
from model.weights import Slice, Weights
from ops.experts import mix_experts
from ops.linear import linear

ALIGNMENT = 32  # finer than other widths', so that eight ranks get equal shares of Qwen's 768


class ExpertNames(NamedTuple):
    """Of an expert's three matrices. Mixtral's are ("w1", "w3", "w2")."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


USUAL_NAMES = ExpertNames()


class SharedExpert(NamedTuple):
    """One that takes every token, with a gain of 1. All ranks split its width."""

    name: str  # such as model.layers.3.mlp.shared_experts
    width: int


class Experts:
    """Gated MLPs without biases, stored as `{name}.{expert}.{names.gate}.weight` and so on.

    The ranks form `ep_size` teams. A team has some of the experts, and splits the width of each.
    While it runs, a token has `top_k * (width + hidden_size)` values alive.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        shard: Shard,
        *,
        hidden_size: int,
        width: int,
        num_experts: int,
        ep_size: int = 1,
        names: ExpertNames = USUAL_NAMES,
        shared: SharedExpert | None = None,
    ) -> None:
        experts, team = shard.experts(num_experts, ep_size)
        alignment = weights.alignment if weights.quantization else ALIGNMENT
        share = team.split(width, alignment)[team.rank]
        self._gate_up = weights.declare_experts(
            [
                [
                    Slice(f"{name}.{i}.{half}.weight", (width, hidden_size), share)
                    for half in names[:2]
                ]
                for i in experts
            ]
        )
        self._down = weights.declare_experts(
            [
                [Slice(f"{name}.{i}.{names.down}.weight", (hidden_size, width), columns=share)]
                for i in experts
            ]
        )
        self._shared = _SharedMlp(weights, shared, names, hidden_size, shard) if shared else None
        self._first, self._count, self._shard = experts.start, num_experts, shard
        self._is_invariant = weights.is_invariant

    def __call__(self, hidden: Tensor, choices: Tensor, gains: Tensor) -> Tensor:
        """[num_tokens, hidden_size] to parts as `linear` gives them, summed over the ranks.

        `choices`, int32, and `gains`, float32, are contiguous [num_tokens, top_k].
        """
        parts = self._shared(hidden) if self._shared else None
        own = mix_experts(
            hidden, choices, gains, self._gate_up, self._down, self._first, self._count, parts,
            self._shard.size == 1, self._is_invariant,
        )  # fmt: skip
        return self._shard.all_reduce(own)


class _SharedMlp:
    """Leaves the sum over the ranks to its caller."""

    def __init__(
        self, weights: Weights, expert: SharedExpert, names: ExpertNames, size: int, shard: Shard
    ) -> None:
        name, width = expert
        share = shard.split(width, weights.alignment)[shard.rank]
        both = [Projection(f"{name}.{half}", width, share) for half in names[:2]]
        self._gate_up = OutputSplitLinear(weights, both, size, has_bias=False)
        down = Slice(f"{name}.{names.down}.weight", (size, width), columns=share)
        self._down, self._is_invariant = weights.declare_matrix(down), weights.is_invariant

    def __call__(self, hidden: Tensor) -> Tensor:
        return linear(self._gate_up.gated(hidden), self._down, None, True, self._is_invariant)
