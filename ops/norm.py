"""The residual connection with the RMS norm after it."""

import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated


@accelerated
def add_norm(residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add a product's parts to `residual`, [num_tokens, hidden_size], in place; return its norm."""
    if parts is not None:
        residual += sum_parts(parts)
    return F.rms_norm(residual, weight.shape, weight, eps)


def sum_parts(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)
