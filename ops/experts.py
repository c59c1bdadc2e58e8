"""A mixture of experts, once its router has chosen."""

import torch
from torch import Tensor

from ops.linear import gated_linear, linear


def mix_experts(
    hidden: Tensor,
    choices: Tensor,
    gains: Tensor,
    gate_up: Tensor,
    down: Tensor,
    first_expert: int,
    parts: Tensor | None,
) -> Tensor:
    """The sum of `parts` and each token's experts times their gains, [1, num_tokens, hidden_size].

    `choices`, int32, and `gains`, float32, are [num_tokens, top_k]. `gate_up` is [num_experts,
    2 * width, hidden_size] and `down` [num_experts, hidden_size, width]: the experts from
    `first_expert` on. A choice of any other adds nothing.
    """
    total = torch.zeros_like(hidden, dtype=torch.float32)
    if parts is not None:
        total += parts.float().sum(0)
    own = choices - first_expert
    for expert in own[(own >= 0) & (own < len(down))].unique().tolist():
        tokens, places = torch.where(own == expert)
        inner = gated_linear(hidden[tokens], gate_up[expert], None)
        outputs = linear(inner, down[expert], None, False)[0]
        total.index_add_(0, tokens, outputs * gains[tokens, places, None])
    return total.to(hidden.dtype)[None]
