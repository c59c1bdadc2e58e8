"""Barring the tokens that a grammar does not allow."""

import torch
from torch import Tensor

from ops.dispatch import accelerated


@accelerated
def apply_masks(logits: Tensor, nodes: Tensor, bits: Tensor) -> None:
    """In the logits of `nodes`, keep token t only if bit t % 32 of word t // 32 is set."""
    shifts = torch.arange(32, dtype=torch.int32, device=bits.device)
    for node, words in zip(nodes.tolist(), bits, strict=True):
        is_barred = (words[:, None] >> shifts & 1).flatten() == 0
        logits[node].masked_fill_(is_barred[: logits.shape[1]], -torch.inf)
