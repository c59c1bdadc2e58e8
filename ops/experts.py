"""A mixture of experts, once its router has chosen."""

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.linear import gate, multiply
from ops.quantized import Matrix, select_expert


@accelerated
def mix_experts(
    hidden: Tensor,
    choices: Tensor,
    gains: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first_expert: int,
    num_experts: int,
    parts: Tensor | None,
    may_split: bool = False,
    is_invariant: bool = False,
) -> Tensor:
    """The sum of `parts` and each token's experts times their gains; in parts, as by `linear`.

    `choices`, int32, and `gains`, float32, are [num_tokens, top_k]. `gate_up` is [num_own,
    2 * width, hidden_size] and `down` [num_own, hidden_size, width]: those from `first_expert` on,
    of the `num_experts` that all ranks have together. A choice of any other adds nothing, but
    with `may_split` there must be none.
    """
    total = torch.zeros_like(hidden, dtype=torch.float32)
    if parts is not None:
        total += parts.float().sum(0)
    own = choices - first_expert
    for expert in own[(own >= 0) & (own < down.shape[0])].unique().tolist():
        tokens, places = torch.where(own == expert)
        both = multiply(hidden[tokens], select_expert(gate_up, expert), None, is_invariant)
        inner = gate(both, is_invariant)
        outputs = multiply(inner, select_expert(down, expert), None, is_invariant)
        total.index_add_(0, tokens, outputs * gains[tokens, places, None])
    return total.to(hidden.dtype)[None]
