"""Tile sizes, by rule from the shapes and the chip. Nothing is tuned while serving.

The rules come from timing whole layers on an H100. They depend on the number of tokens only through
its next power of two, so start-up can compile every variant.
"""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ops.attention.interface import Geometry
from ops.kernels import chip

MAX_PRODUCT_TOKENS = 128  # beyond this, cuBLAS is faster
PRODUCT_HEIGHT = 64  # the least that Hopper's warpgroup instructions take
MAX_PRODUCT_PARTS = 4
MAX_INPUTS = 128  # in a block of any invariant product's tile
INVARIANT_KEYS = 32  # in a block, whose highest score decides how its weights are rounded


class ProductTile(NamedTuple):
    num_tokens: int
    num_outputs: int  # the rows of its tile that a program fills; a multiple of 8
    num_inputs: int
    num_parts: int
    num_stages: int
    prefetch_bytes: int  # of each weight row, fetched into L2 while the kernel before finishes


class AttentionTile(NamedTuple):
    is_wide: bool
    num_queries: int  # tokens times the heads in a group
    num_keys: int
    num_warps: int
    num_stages: int  # looking up pages takes half of them
    num_programs: int


class MergeTile(NamedTuple):
    num_heads: int
    num_parts: int
    num_warps: int


@cache
def product_tile(
    num_tokens: int,
    num_outputs: int,
    num_inputs: int,
    is_gated: bool,
    may_split: bool,
    is_invariant: bool,
) -> ProductTile | None:
    """Gives every SM a like share of the weights. None where cuBLAS should do the product."""
    if num_tokens > MAX_PRODUCT_TOKENS:
        return None
    gpu, tokens = chip.current_chip(), max(16, next_power_of_2(num_tokens))
    inputs = MAX_INPUTS if tokens < 128 and gpu.is_hopper else 64
    programs_per_sm = 2 if may_split and _count_sets(num_outputs) == 1 else 1
    num_parts = count_parts(num_outputs, num_inputs, is_invariant) if may_split else 1
    wave = max(gpu.num_sms * programs_per_sm // num_parts, 1)
    num_waves = cdiv(num_outputs, PRODUCT_HEIGHT * wave)
    outputs = 8 * cdiv(num_outputs, 8 * wave * num_waves)

    stage_bytes = 2 * inputs * (PRODUCT_HEIGHT * (1 + is_gated) + tokens)
    depth = 512 if is_gated or num_waves > 1 else 768  # inputs in flight
    num_stages = min(
        depth // inputs, 8, gpu.shared_bytes * 7 // 8 // programs_per_sm // stage_bytes
    )
    prefetch_bytes = 0 if num_waves > 1 else 1024 if num_inputs > 4096 else 512
    return ProductTile(tokens, outputs, inputs, num_parts, max(num_stages, 2), prefetch_bytes)


def count_parts(num_outputs: int, num_inputs: int, is_invariant: bool) -> int:
    """Where only one set of tiles fits, two programs share each SM and each tile.

    Invariant parts end where a block of inputs ends in every tile.
    """
    num_sets = _count_sets(num_outputs)
    most = min(2 if num_sets == 1 else num_sets, MAX_PRODUCT_PARTS, num_inputs // 256)
    counts = range(most, 1, -1)
    return next((n for n in counts if not (is_invariant and num_inputs % (n * MAX_INPUTS))), 1)


def _count_sets(num_outputs: int) -> int:
    """The whole sets of a product's tiles in one wave."""
    return int(chip.current_chip().num_sms // cdiv(num_outputs, PRODUCT_HEIGHT))


def splits_in_halves(num_tokens: int, num_outputs: int, num_inputs: int) -> bool:
    """cuBLAS would split such a product itself, and spend a kernel on adding the halves."""
    is_deep = num_inputs >= max(3 * num_outputs, 8192) and num_inputs % 16 == 0
    return is_deep and MAX_PRODUCT_TOKENS < num_tokens <= 384


def narrow_tile(geometry: Geometry, num_tokens: int) -> AttentionTile:
    tile = _narrow_tile(geometry, num_tokens)
    return _make_invariant(tile, geometry) if geometry.is_invariant else tile


def wide_tile(geometry: Geometry, num_tokens: int, fills_gpu: bool) -> AttentionTile:
    tile = _wide_tile(geometry, num_tokens, fills_gpu)
    return _make_invariant(tile, geometry) if geometry.is_invariant else tile


def _make_invariant(tile: AttentionTile, geometry: Geometry) -> AttentionTile:
    """Fewer queries, or more warps, leave registers for the fold. These were not timed.

    Hopper's warpgroup instructions, which take 64 queries, would get FP8 keys in another order.
    """
    most = 32 if geometry.latent_dim or geometry.has_fp8_cache else 64
    group = 1 if geometry.latent_dim else next_power_of_2(geometry.group_size)
    return tile._replace(
        num_queries=min(tile.num_queries, max(most, group)),
        num_keys=min(tile.num_keys, INVARIANT_KEYS),
        num_warps=max(tile.num_warps, 2),
        num_programs=min(tile.num_programs, 4 * chip.current_chip().num_sms),
    )


def _narrow_tile(geometry: Geometry, num_tokens: int) -> AttentionTile:
    """Few rows get few programs with long strides, which leaves fewer parts to merge."""
    num_sms = chip.current_chip().num_sms
    num_queries = max(16, next_power_of_2(geometry.group_size))  # larger trees get wide tiles
    if geometry.latent_dim:
        return _latent_tile(geometry, False, num_queries)
    if num_queries > 16 or not _is_light(geometry):
        return AttentionTile(False, num_queries, 32, 4, 3, 3 * num_sms)
    if num_tokens <= 4:
        return AttentionTile(False, num_queries, 64, 4, 5, num_sms)
    if num_tokens <= 16:
        return AttentionTile(False, num_queries, 32, 2, 5, 3 * num_sms)
    if geometry.has_fp8_cache:  # with half the bytes to a key, more programs must be reading
        return AttentionTile(False, num_queries, 32, 1, 3, 8 * num_sms)
    programs_per_sm = max(geometry.num_kv_heads, 4) if num_tokens <= 256 else 8
    num_warps, most = (2, 6) if num_tokens <= 64 else (1, 8)
    return AttentionTile(False, num_queries, 32, num_warps, 3, min(programs_per_sm, most) * num_sms)


def _wide_tile(geometry: Geometry, num_tokens: int, fills_gpu: bool) -> AttentionTile:
    """One that does not fill the GPU leaves room for the narrow launch to run beside it."""
    num_sms, group = chip.current_chip().num_sms, next_power_of_2(geometry.group_size)
    if geometry.latent_dim:
        return _latent_tile(geometry, True, 64)
    if not _is_light(geometry):
        return AttentionTile(True, max(32, group), 32, 4, 2, num_sms * (1 + fills_gpu))
    if fills_gpu:
        return AttentionTile(True, max(128, group), 64, 4, 3, 2 * num_sms)
    return AttentionTile(True, max(64, group), 64, 4, 3 if num_tokens <= 32 else 5, num_sms)


def divide_heads(geometry: Geometry, tile: AttentionTile) -> tuple[int, tuple[int, int]]:
    """The heads that share a program, and the grid: the number of such groups, and of lanes.

    A group is a KV head's, unless that is too large for the tile, as it can be in latent attention.
    """
    group = min(geometry.group_size, tile.num_queries)
    num_groups = cdiv(geometry.num_heads, group)
    return group, (num_groups, max(1, tile.num_programs // num_groups))


def merge_tile(num_tokens: int, num_heads: int, value_dim: int) -> MergeTile:
    """Few tokens have many parts each, and many tokens few."""
    if value_dim > 256:  # more would not fit in the registers
        return MergeTile(1, 8, 4) if num_tokens <= 256 else MergeTile(8, 1, 4)
    if num_tokens <= 32:
        return MergeTile(1, 8, 1)
    if num_tokens <= 256:
        return MergeTile(4, 4, 1)
    return MergeTile(min(32, next_power_of_2(num_heads)), 1, 4)


def _latent_tile(geometry: Geometry, is_wide: bool, num_queries: int) -> AttentionTile:
    """The most that registers and shared memory hold with values of 512."""
    gpu = chip.current_chip()
    if geometry.dtype.itemsize > 2:
        return AttentionTile(is_wide, 16, 16, 8, 1, gpu.num_sms)
    if gpu.is_hopper and not geometry.has_fp8_cache:
        if num_queries >= 64:
            return AttentionTile(is_wide, 64, 64, 8, 3, gpu.num_sms)
        return AttentionTile(is_wide, num_queries, 64, 8, 5, gpu.num_sms)
    if num_queries >= 32:
        return AttentionTile(is_wide, 32, 32, 8, 3, gpu.num_sms)
    return AttentionTile(is_wide, 16, 32, 4, 5 if gpu.is_hopper else 3, 2 * gpu.num_sms)


def _is_light(geometry: Geometry) -> bool:
    return geometry.head_dim * geometry.dtype.itemsize <= 256
