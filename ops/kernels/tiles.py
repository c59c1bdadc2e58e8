"""Tile sizes, by rule from the shapes and the chip. Nothing is tuned while serving."""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ops.attention.interface import Geometry
from ops.kernels import chip

MAX_PRODUCT_TOKENS = 128  # beyond this, cuBLAS is faster


class ProductTile(NamedTuple):
    num_tokens: int
    height: int
    num_outputs: int  # the rows of that height that a program fills; a multiple of 8
    num_inputs: int
    num_parts: int
    num_warps: int
    num_stages: int
    prefetch_bytes: int  # of each weight row, fetched into L2 while the kernel before finishes


class AttentionTile(NamedTuple):
    is_wide: bool
    num_queries: int  # tokens times the heads in a group
    num_keys: int
    num_warps: int
    num_stages: int
    num_programs: int
    overhead: int  # of an item, in keys that would take as long
    prefetches: bool = True


@cache
def product_tile(
    num_tokens: int, num_outputs: int, num_inputs: int, is_gated: bool, may_split: bool
) -> ProductTile | None:
    """None where cuBLAS should do the product."""
    if num_tokens > MAX_PRODUCT_TOKENS:
        return None
    gpu = chip.current_chip()
    tokens = max(16, next_power_of_2(num_tokens))
    inputs = 128 if tokens <= 32 else 64
    num_parts = 1
    if may_split:
        num_parts = max(1, min(gpu.num_sms // cdiv(num_outputs, 64), num_inputs // (2 * inputs), 4))
    num_tiles = gpu.num_sms // num_parts
    num_tiles *= cdiv(num_outputs, 64 * num_tiles)
    outputs = 8 * cdiv(num_outputs, 8 * num_tiles)
    stage_bytes = 2 * inputs * (64 * (1 + is_gated) + tokens)
    num_stages = max(2, min(min(gpu.shared_bytes, 150_000) // stage_bytes, 8))
    return ProductTile(tokens, 64, outputs, inputs, num_parts, 4, num_stages, 512)


def merge_tile(num_tokens: int) -> tuple[int, int, int]:
    """The heads and the parts that a program takes at once, and its warps."""
    return (2, 16, 4) if num_tokens <= 32 else (16, 2, 4)


def attention_tiles(geometry: Geometry) -> tuple[AttentionTile, AttentionTile]:
    """The narrow tile and the wide one."""
    gpu = chip.current_chip()
    group = next_power_of_2(geometry.group_size)
    head_bytes = next_power_of_2(geometry.head_dim) * geometry.dtype.itemsize
    num_keys = 64 if head_bytes <= 256 else 32
    tree = next_power_of_2(geometry.group_size * geometry.max_width)
    narrow = AttentionTile(False, max(16, group, min(tree, 64)), 32, 2, 3, 4 * gpu.num_sms, 96)
    if gpu.is_hopper and head_bytes <= 256:
        return narrow, AttentionTile(True, max(128, group), 64, 8, 5, gpu.num_sms, 256)
    num_queries = max(128 if head_bytes <= 256 else 64, group)
    return narrow, AttentionTile(True, num_queries, num_keys, 8, 2, gpu.num_sms, 256)
