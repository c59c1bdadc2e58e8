"""Random matrices in each layout that the kernels take."""

import torch
from torch import Tensor

from ops.quantized import ALL_INPUTS, FP8, Matrix, Quantized, pack_scales

# Whether it has 4 bits, its block, and whether its groups are scattered.
LAYOUTS = {
    "fp8-block": (False, (128, 128), False),
    "fp8-rounding": (False, (128, 128), False),
    "fp8-cut-block": (False, (8, 32), False),
    "fp8-rows": (False, (1, ALL_INPUTS), False),
    "4-bit": (True, (1, 128), False),
    "4-bit-small-groups": (True, (1, 24), False),
    "4-bit-reordered": (True, (1, 32), True),
}


def random_matrix(
    layout: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Matrix:
    """Its products with unit inputs are near 1. The layout "plain" is unquantized."""
    *experts, height, width = shape
    if layout == "plain":
        return (torch.randn(shape, device=device) / width**0.5).to(dtype)
    is_4_bit, block, is_reordered = LAYOUTS[layout]
    num_groups = -(-width // block[1])
    scales = torch.rand(*experts, num_groups, -(-height // block[0]), device=device) + 0.5
    scales /= width**0.5
    if not is_4_bit:
        values, rounds = (torch.randn(shape, device=device) * 64).to(FP8), layout == "fp8-rounding"
        scales = scales.mT.contiguous().mT if rounds else scales
        return Quantized(values, scales / 64, None, block, rounds)

    def integers(end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, device=device, dtype=torch.int32)

    scales = pack_scales((scales / 6).to(dtype), integers(16, *scales.shape))
    groups = integers(num_groups, *experts, width) if is_reordered else None
    return Quantized(integers(256, *shape[:-1], width // 2).byte(), scales, groups, block)
