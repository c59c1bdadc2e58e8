"""The router of a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.linear import multiply, sigmoid


class Routing(NamedTuple):
    top_k: int
    normalizes: bool = True  # whether the chosen experts' scores are scaled to a sum of 1
    is_sigmoid: bool = False  # otherwise the scores are a softmax
    gain: float = 1.0
    # A token's experts come from the `top_groups` groups whose two best have the highest sum.
    num_groups: int = 1
    top_groups: int = 1


@accelerated
def choose_experts(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    is_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each token's experts, int32, and their gains, float32: [num_tokens, top_k], the best first.

    weight: [num_experts, hidden_size]. The logits are float32, whatever its type.
    bias: [num_experts] float32, which sways the choice and not the gains
    """
    logits = multiply(hidden.float(), weight.float(), None, is_invariant)
    scores = sigmoid(logits) if routing.is_sigmoid else logits.softmax(dim=1)
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.num_groups:
        groups = merits.unflatten(1, (routing.num_groups, -1))
        order = groups.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
        is_out = order.argsort(dim=1) >= routing.top_groups
        merits = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    choices = merits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    gains = scores.gather(1, choices)
    if routing.normalizes:
        gains /= gains.sum(1, keepdim=True) + 1e-20
    return choices.int().contiguous(), gains * routing.gain
