"""Any rectangle of a stored matrix, also one whose edges fall inside blocks."""

import math

import torch

from model.quantization.format import Format, Module, cover
from model.quantization.nibbles import PER_WORD
from ops.quantized import ALL_INPUTS, Quantized


def fit_block(stored: Format, shares: list[range], columns: range) -> tuple[int, int]:
    """The largest block that describes these columns of these rows, set one below the other.

    Where a share cuts a stored block, the scale is repeated for several smaller ones.
    """
    height, width = stored.block
    edges = [share.start for share in shares] + [len(share) for share in shares[:-1]]
    if not stored.is_reordered and len(cover(columns, width)) > 1:
        width = math.gcd(width, columns.start)
    return math.gcd(height, *edges), width


def read_part(
    stored: Format, module: Module, rows: range, columns: range, block: tuple[int, int]
) -> Quantized:
    """With scales for blocks of `block`, which comes from `fit_block`."""
    height, width = stored.block
    is_free = stored.is_reordered or width == ALL_INPUTS
    outer_rows = _widen(rows, height, module.shape[0])
    outer_columns = _widen(columns, 1 if is_free else width, module.shape[1])
    values, scales, groups, *_ = stored.read(module, outer_rows, outer_columns)

    top, left = rows.start - outer_rows.start, columns.start - outer_columns.start
    bottom, right, per_byte = top + len(rows), left + len(columns), 1 + stored.is_4_bit
    assert left % per_byte == right % per_byte == 0
    values = values[top:bottom, left // per_byte : right // per_byte]
    scales = scales[:, torch.arange(top, bottom, block[0], device=scales.device) // height]
    if groups is not None:
        return Quantized(values, scales, groups[left:right], block)
    scales = scales[torch.arange(left, right, block[1], device=scales.device) // width]
    return Quantized(values, scales, None, block)


def _widen(indices: range, block: int, length: int) -> range:
    size = math.lcm(block, PER_WORD)
    runs = cover(indices, size)
    return range(runs.start * size, min(runs.stop * size, length))
