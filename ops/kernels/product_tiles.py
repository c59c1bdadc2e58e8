"""Tile sizes for quantized products, invariant ones of many tokens, and experts.

These rules come from arithmetic on the chips' limits, not from timing. They depend on the number of
tokens only through `token_class`, so start-up can compile every variant.
"""

import math
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from ops.kernels import chip
from ops.kernels.tiles import MAX_PRODUCT_PARTS, PRODUCT_HEIGHT, count_parts
from ops.quantized import INPUT_GROUP, Matrix, Quantized

MANY_TOKENS = 512  # this many or more
MAX_STAGES = 5


class Tile(NamedTuple):
    num_rows: int  # tokens
    num_outputs: int
    num_inputs: int
    run: int  # the inputs side by side that are sure to share a scale
    num_parts: int
    num_warps: int
    num_stages: int
    prefetch_bytes: int = 512  # of each weight row, fetched into L2 during the kernel before


def token_class(num_tokens: int) -> int:
    return min(next_power_of_2(num_tokens), MANY_TOKENS)


def dense_tile(
    num_tokens: int,
    weight: Matrix,
    itemsize: int,
    may_split: bool = False,
    is_invariant: bool = False,
) -> Tile:
    """Each program restores its weights once, so the more tokens in a tile, the less that costs."""
    gpu, tokens = chip.current_chip(), token_class(num_tokens)
    most = 256 if tokens == MANY_TOKENS and gpu.is_hopper and itemsize == 2 else 128
    tile = _fit_tile(min(max(tokens, 16), most), weight, itemsize, tokens == MANY_TOKENS)
    num_outputs, num_inputs = weight.shape[-2:]
    if may_split and is_invariant:
        return tile._replace(num_parts=count_parts(num_outputs, num_inputs, is_invariant))
    if not may_split or tokens == MANY_TOKENS:
        return tile
    # While one program on an SM restores weights, another can multiply.
    num_programs = cdiv(num_outputs, tile.num_outputs) * cdiv(tokens, tile.num_rows)
    num_parts = min(cdiv(2 * gpu.num_sms, num_programs), MAX_PRODUCT_PARTS, num_inputs // 512)
    return tile._replace(num_parts=max(num_parts, 1))


def suits_cublas(num_tokens: int, weight: Matrix) -> bool:
    """Of quantized weights it takes only FP8, in whole blocks of 128 and fours of groups."""
    if not isinstance(weight, Quantized):
        return True
    num_outputs, num_inputs = weight.shape
    is_whole = weight.block == (INPUT_GROUP, INPUT_GROUP) and num_outputs % INPUT_GROUP == 0
    fits = weight.rounds_inputs and is_whole and num_inputs % (4 * INPUT_GROUP) == 0
    return fits and num_tokens > 256 and _has_block_scaling()


def _has_block_scaling() -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return chip.current_chip().is_hopper and cuda >= (12, 9)


def expert_rows(num_tokens: int, top_k: int, num_experts: int) -> int:
    """Room for twice an expert's mean load, so that few experts are read a second time."""
    tokens = token_class(num_tokens)
    if tokens == MANY_TOKENS:
        return 128
    return max(min(next_power_of_2(cdiv(2 * tokens * top_k, num_experts)), tokens, 128), 16)


def expert_tile(num_rows: int, weights: Matrix, itemsize: int, is_single: bool) -> Tile:
    return _fit_tile(num_rows, weights, itemsize, num_rows == 128)


def _fit_tile(num_rows: int, weight: Matrix, itemsize: int, is_large: bool) -> Tile:
    """A large tile has an SM to itself. Two or more of the others share one."""
    gpu, outputs, num_warps = chip.current_chip(), PRODUCT_HEIGHT << is_large, 4 << is_large
    if isinstance(weight, Quantized) and weight.rounds_inputs:
        return Tile(min(num_rows, 128), 64, 128, 128, 1, 4, 4)
    inputs = run = 128 // itemsize
    row_bytes = 128
    if isinstance(weight, Quantized):
        inputs *= 2 if num_rows <= 64 else 1
        # Before Hopper, warps divide the tokens too, and each restores the weights for itself.
        if is_large and not gpu.is_hopper and itemsize == 2:
            inputs, num_warps = 32, 4
        run = math.gcd(inputs, weight.block[1]) if weight.groups is None else 1
        if run < 8:  # the scales take more room than the values
            inputs = 32
        row_bytes = inputs // (1 + weight.is_4_bit) + 4 * inputs // run
    stage_bytes = outputs * row_bytes + num_rows * inputs * itemsize
    room = gpu.shared_bytes * 7 // 8 // (1 if is_large else 2)
    num_stages = max(min(room // stage_bytes, MAX_STAGES), 2)
    return Tile(num_rows, outputs, inputs, run, 1, num_warps, num_stages)
