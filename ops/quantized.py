"""The two layouts in which quantized weights are held, FP8 and 4-bit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ops import dispatch

FP8 = torch.float8_e4m3fn
ALL_INPUTS = 2**30  # the width of a block that spans its rows, however long they are
NIBBLE = 0xF
INPUT_GROUP = 128  # a token's inputs that share a scale when they are rounded to FP8
EXPONENT_BITS, MIN_POWER = 0x7F800000, 2.0**-100
ROUNDED_POWER = 128  # a group's largest value is scaled to between this and twice this


class Quantized(NamedTuple):
    """A matrix [num_outputs, num_inputs]. The tensors may have a leading dimension of experts.

    A weight is (value - zero point) * scale. A block of weights shares a scale and a zero point,
    and the blocks over the same inputs are a group. FP8 has no zero point. That of 4-bit values is
    in the lowest four bits of the scale, which a scale stored in 16 bits does not use.
    """

    values: Tensor  # FP8, or uint8 [num_outputs, num_inputs / 2] with the even input's bits low
    scales: Tensor  # float32 [num_groups, ceil(num_outputs / block[0])]
    groups: Tensor | None  # int32 [num_inputs], each input's group, where groups are not runs
    block: tuple[int, int]  # outputs and inputs
    rounds_inputs: bool = False  # to FP8, so that its products run on the FP8 tensor cores

    @property
    def is_4_bit(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, num_bytes = self.values.shape
        return *leading, num_bytes * (1 + self.is_4_bit)


Matrix = Tensor | Quantized


def select_expert(matrices: Matrix, expert: int) -> Matrix:
    if isinstance(matrices, Tensor):
        return matrices[expert]
    groups = None if matrices.groups is None else matrices.groups[expert]
    return matrices._replace(
        values=matrices.values[expert], scales=matrices.scales[expert], groups=groups
    )


def can_round_inputs(
    device: torch.device, dtype: torch.dtype, num_inputs: int, block_width: int
) -> bool:
    if not dispatch.uses_kernels(device) or dtype.itemsize != 2:
        return False
    from ops.kernels import chip

    return chip.current_chip().is_hopper and math.gcd(num_inputs, block_width) % INPUT_GROUP == 0


def round_inputs(hidden: Tensor) -> Tensor:
    """To FP8 and back. Each group's scale is a power of two, so scaling rounds nothing."""
    groups = hidden.float().unflatten(-1, (-1, INPUT_GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_POWER)
    scales = (largest.view(torch.int32) & EXPONENT_BITS).view(torch.float32) / ROUNDED_POWER
    return ((groups / scales).to(FP8).float() * scales).flatten(-2).to(hidden.dtype)


def pack_4_bit(
    values: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor | None, group_size: int
) -> Quantized:
    """From uint8 `values`, [num_outputs, num_inputs], and the rest, [num_groups, num_outputs]."""
    pairs = values[:, ::2] | values[:, 1::2] << 4
    return Quantized(pairs, pack_scales(scales, zeros), groups, (1, group_size))


def pack_scales(scales: Tensor, zeros: Tensor) -> Tensor:
    return (scales.float().view(torch.int32) & ~NIBBLE | zeros).view(torch.float32)


def dequantize(matrix: Quantized) -> Tensor:
    """[num_outputs, num_inputs] float32."""
    values, scales, groups, (height, width), _ = matrix
    num_outputs, num_inputs = matrix.shape
    if groups is None:
        groups = torch.arange(num_inputs, device=values.device) // width
    scales = scales.T.repeat_interleave(height, dim=0)[:num_outputs].index_select(1, groups)
    if not matrix.is_4_bit:
        return values.float() * scales
    words = scales.view(torch.int32)
    values = torch.stack([values & NIBBLE, values >> 4], dim=-1).flatten(1)
    return (values - (words & NIBBLE)) * (words & ~NIBBLE).view(torch.float32)
