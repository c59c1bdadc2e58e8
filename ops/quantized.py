"""The two layouts in which quantized weights are held, FP8 and 4-bit."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
ALL_INPUTS = 2**30  # the width of a block that spans its rows, however long they are
NIBBLE = 0xF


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
    values, scales, groups, block = matrices
    return Quantized(
        values[expert], scales[expert], None if groups is None else groups[expert], block
    )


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
    values, scales, groups, (height, width) = matrix
    num_outputs, num_inputs = matrix.shape
    if groups is None:
        groups = torch.arange(num_inputs, device=values.device) // width
    scales = scales.T.repeat_interleave(height, dim=0)[:num_outputs].index_select(1, groups)
    if not matrix.is_4_bit:
        return values.float() * scales
    words = scales.view(torch.int32)
    values = torch.stack([values & NIBBLE, values >> 4], dim=-1).flatten(1)
    return (values - (words & NIBBLE)) * (words & ~NIBBLE).view(torch.float32)
