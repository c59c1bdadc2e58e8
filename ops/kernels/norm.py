"""The residual connection with the RMS norm after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops.kernels.chip import admit_next, await_previous, launch


def add_norm(residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    num_tokens, width = residual.shape
    outputs, block = torch.empty_like(residual), triton.next_power_of_2(width)
    launch(
        _add_norm, (num_tokens,), residual, parts, weight, outputs, eps, width, block,
        NUM_PARTS=0 if parts is None else len(parts), num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return outputs


@triton.jit
def _add_norm(
    residual, parts, weight, outputs, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, NUM_PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_previous(OVERLAPS)
    x = tl.load(residual + offsets, inside, 0.0)
    if NUM_PARTS > 0:
        update = sum_parts(parts + offsets, inside, tl.num_programs(0) * WIDTH, NUM_PARTS)
        x = (x.to(tl.float32) + update).to(x.dtype)
        tl.store(residual + offsets, x, inside)
    x = x.to(tl.float32)
    tl.store(outputs + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)


@triton.jit
def sum_parts(first, mask, stride, NUM_PARTS: tl.constexpr):
    total = tl.load(first, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, NUM_PARTS):
        total += tl.load(first + part * stride, mask, 0.0)
    return total
