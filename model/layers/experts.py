"""The experts of a mixture. The router that chooses among them is the family's own."""

from typing import NamedTuple

from torch import Tensor

from model.layers.mlp import USUAL_NAMES, GatedMlp, MlpLayout, MlpNames
from model.sharding import Shard
from model.weights import Slice, Weights
from ops.experts import mix_experts

ALIGNMENT = 32  # finer than other widths', so that eight ranks get equal shares of Qwen's 768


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
        names: MlpNames = USUAL_NAMES,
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
        self._shared = None
        if shared:
            layout = MlpLayout(hidden_size, shared.width, names=names)
            self._shared = GatedMlp(weights, shared.name, layout, shard)
        self._first, self._count, self._shard = experts.start, num_experts, shard
        self._is_invariant = weights.is_invariant

    def __call__(self, hidden: Tensor, choices: Tensor, gains: Tensor) -> Tensor:
        """[num_tokens, hidden_size] to parts as `linear` gives them, summed over the ranks.

        `choices`, int32, and `gains`, float32, are contiguous [num_tokens, top_k].
        """
        parts = self._shared.own_parts(hidden) if self._shared else None
        own = mix_experts(
            hidden, choices, gains, self._gate_up, self._down, self._first, self._count, parts,
            self._shard.size == 1, self._is_invariant,
        )  # fmt: skip
        return self._shard.all_reduce(own)
