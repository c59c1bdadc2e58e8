"""The product of tiles of tokens with any kind of weights, or each with an expert of its own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops.kernels import chip
from ops.kernels.activation import silu
from ops.kernels.chip import admit_next, await_previous, launch, prefetch
from ops.kernels.product_tiles import Tile, dense_tile
from ops.kernels.quantized import restore_4_bit, restore_fp8
from ops.quantized import Matrix, Quantized

BAND = tl.constexpr(8)  # tiles of tokens that run together, and so share weights in L2


class Routes(NamedTuple):
    """A pair is a token with one of its choices, numbered `token * top_k + choice`."""

    pairs: Tensor  # int32 [num_pairs], in order of their experts
    tiles: Tensor  # int32 [num_tiles, 3]: an expert, a start in `pairs`, and a count, maybe 0


def tiled_linear(
    hidden: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    is_gated: bool,
    may_split: bool,
    is_invariant: bool,
) -> Tensor:
    """[num_parts, num_tokens, num_outputs]"""
    tile = dense_tile(len(hidden), weight, hidden.itemsize, may_split, is_invariant)
    shape = tile.num_parts, len(hidden), weight.shape[0] // (1 + is_gated)
    parts = hidden.new_empty(shape, dtype=torch.float32 if tile.num_parts > 1 else hidden.dtype)
    multiply(hidden, weight, bias, parts, tile)
    return parts


def multiply(
    hidden: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    outputs: Tensor,
    tile: Tile,
    routes: Routes | None = None,
) -> None:
    """Gated, if `outputs` is half as wide as `weight` is high.

    With `routes`, `outputs` has a row for each pair, and `hidden` one for each pair or each token.
    """
    (height, num_inputs), (num_rows, width) = weight.shape[-2:], outputs.shape[-2:]
    if isinstance(weight, Quantized):
        tensors = weight.values.view(torch.int8), weight.scales, weight.groups
        layout = *weight.block, weight.scales.shape[-2], 1 + weight.is_4_bit
    else:
        tensors, layout = (weight, None, None), (1, 1, 1, 1)  # type: ignore[assignment]
    num_tiles = len(routes.tiles) if routes else triton.cdiv(num_rows, tile.num_rows)
    launch(
        _tile_product, (triton.cdiv(height, tile.num_outputs), num_tiles, tile.num_parts),
        hidden.contiguous(), *tensors, bias, outputs, *(routes or (None, None)),
        num_rows, num_rows // len(hidden), width, num_inputs, *layout,
        tile.num_rows, tile.num_outputs, tile.num_inputs, tile.run,
        HALVES=height // width, IS_EVEN=num_inputs % tile.num_inputs == 0,
        CONVERTS_FP8=chip.current_chip().is_hopper,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _tile_product(
    hidden, values, scales, groups, bias, outputs, pairs, tiles,
    num_rows, rows_per_input, width, num_inputs, block_height, block_width, num_groups,
    PER_BYTE: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    RUN: tl.constexpr, HALVES: tl.constexpr, IS_EVEN: tl.constexpr, CONVERTS_FP8: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which the tensor cores can take from registers.

    A gated tile has the gate's rows in its upper half, and those of `up` in its lower.
    """
    admit_next(OVERLAPS)
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), BAND
    )
    part, num_parts, num_blocks = tl.program_id(2), tl.num_programs(2), tl.cdiv(num_inputs, INPUTS)
    first, end = num_blocks * part // num_parts, num_blocks * (part + 1) // num_parts
    COLUMNS: tl.constexpr = OUTPUTS // HALVES
    lanes, height = tl.arange(0, OUTPUTS), HALVES * width
    own = lanes // COLUMNS * width + tl.minimum(column_tile * COLUMNS + lanes % COLUMNS, width - 1)
    stride = num_inputs // PER_BYTE
    values += own.to(tl.int64) * stride
    if OVERLAPS and tiles is None and ROWS <= 64:
        skipped = first * (INPUTS // PER_BYTE)
        prefetch(values + skipped, tl.minimum(stride - skipped, 512), 512)
    await_previous(OVERLAPS)

    expert, rows, is_row, count = _find_rows(pairs, tiles, row_tile, num_rows, ROWS)
    if count == 0:
        return
    values += expert * height * stride
    scale_stride = tl.cdiv(height, block_height)
    if scales is not None:
        scales += expert * num_groups * scale_stride + own // block_height
    if groups is not None:
        groups += expert * num_inputs
    hidden += (rows // rows_per_input)[None, :] * num_inputs
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    tl.assume(first < end)  # or ptxas has each tensor core instruction wait for the last
    for block in range(first, end):
        inner, inside = _span(block, INPUTS, 1, num_inputs, IS_EVEN)
        inputs = tl.load(hidden + inner[:, None], inside[:, None] & is_row[None, :], 0.0)
        weights = _load_weights(
            values, scales, groups, block, num_inputs, block_width, scale_stride, inputs.dtype,
            PER_BYTE, INPUTS, RUN, IS_EVEN, CONVERTS_FP8,
        )  # fmt: skip
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + own, part == 0, 0.0)[:, None]
    if HALVES == 2:
        gate, up = total.reshape(2, COLUMNS, ROWS).permute(1, 2, 0).split()
        total = silu(gate) * up
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    outputs += (part * num_rows + rows[None, :]) * width + columns
    tl.store(outputs, total, (columns < width) & is_row[None, :])


@triton.jit
def _find_rows(pairs, tiles, tile, num_rows, ROWS: tl.constexpr):
    """The tile's expert, its rows of the outputs, which of them are real, and how many."""
    lanes = tl.arange(0, ROWS)
    if tiles is None:
        expert, rows, count = 0, tile * ROWS + lanes, num_rows - tile * ROWS
    else:
        expert, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 2)
        rows = tl.load(pairs + tl.load(tiles + 3 * tile + 1) + lanes, lanes < count, 0)
    return tl.cast(expert, tl.int64), rows.to(tl.int64), lanes < count, count


@triton.jit
def _load_weights(
    values, scales, groups, block, num_inputs, block_width, scale_stride, dtype: tl.constexpr,
    PER_BYTE: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, IS_EVEN: tl.constexpr,
    CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    """[OUTPUTS, INPUTS], from pointers to each row's first value and first scale."""
    places, inside = _span(block, INPUTS // PER_BYTE, 1, num_inputs // PER_BYTE, IS_EVEN)
    weights = tl.load(values[:, None] + places[None, :], inside[None, :], 0)
    if scales is not None:
        starts, is_run = _span(block, INPUTS // RUN, RUN, num_inputs, IS_EVEN)
        group = starts // block_width if groups is None else tl.load(groups + starts, is_run, 0)
        factors = tl.load(scales[:, None] + group[None, :] * scale_stride, is_run[None, :], 0.0)
        if PER_BYTE == 2:
            weights = restore_4_bit(weights, factors, dtype)
        else:
            weights = restore_fp8(weights, factors, dtype, CONVERTS_FP8)
    return weights


@triton.jit
def _span(block, COUNT: tl.constexpr, STEP: tl.constexpr, end, IS_EVEN: tl.constexpr):
    """A block's indices, and which of them are before the end."""
    indices = (block * COUNT + tl.arange(0, COUNT)) * STEP
    return indices, tl.full((COUNT,), True, tl.int1) if IS_EVEN else indices < end
