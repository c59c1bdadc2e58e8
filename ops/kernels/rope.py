"""Rotary position embedding with the write to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops.kernels.chip import admit_next, await_previous, launch
from ops.kernels.norm import sum_parts
from ops.rope import FP8_MAX, HeadNorms
from ops.tables import Places

LARGEST_FP8 = tl.constexpr(FP8_MAX)


def rotate_and_store(
    parts: Tensor,
    norms: HeadNorms | None,
    cos_sin: Tensor,
    places: Places,
    cache: Tensor,
    dtype: torch.dtype | None = None,
    is_invariant: bool = False,
) -> Tensor:
    num_parts, num_tokens, width = parts.shape
    num_kv_heads, head_dim = cache.shape[2:]
    num_heads = width // head_dim - 2 * num_kv_heads
    queries = cache.new_empty((num_tokens, num_heads, head_dim), dtype=dtype)
    heads, num_warps = (1, 1) if num_tokens <= 32 else (4, 1) if num_tokens <= 256 else (8, 2)
    if is_invariant:  # the order of a norm's sum follows the tile
        heads, num_warps = 4, 1
    launch(
        _rotate_and_store, (num_tokens, triton.cdiv(width // head_dim, heads)),
        parts, *(norms or (None, None, None)), cos_sin, places.position, places.slot,
        queries, cache[0], cache[1], num_heads, num_kv_heads, head_dim // 2,
        triton.next_power_of_2(head_dim // 2), heads, num_parts, num_warps=num_warps,
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_and_store(
    parts, query_norm, key_norm, eps, cos_sin, positions, slots, queries, keys, values,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr, HEADS: tl.constexpr, NUM_PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    NUM_ALL: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, HALF_BLOCK)[None, :]
    is_query, is_value = heads < NUM_HEADS, heads >= NUM_HEADS + NUM_KV_HEADS
    inside = (heads < NUM_ALL) & (dims < HALF)
    slot = tl.load(slots + token).to(tl.int64)
    angles = cos_sin + tl.load(positions + token) * 2 * HALF + dims
    cos, sin = tl.load(angles, dims < HALF, 0.0), tl.load(angles + HALF, dims < HALF, 0.0)
    if query_norm is not None:
        low_scale = _load_scale(query_norm + dims, key_norm + dims, is_query, dims < HALF)
        high_dims = HALF + dims
        high_scale = _load_scale(
            query_norm + high_dims, key_norm + high_dims, is_query, dims < HALF
        )
    await_previous(OVERLAPS)

    first = parts + (token * NUM_ALL + heads) * 2 * HALF + dims
    stride = tl.num_programs(0) * NUM_ALL * 2 * HALF
    raw_low = sum_parts(first, inside, stride, NUM_PARTS)
    raw_high = sum_parts(first + HALF, inside, stride, NUM_PARTS)
    low, high = raw_low, raw_high
    if query_norm is not None:
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low, high = low * norm * low_scale, high * norm * high_scale
    low, high = low * cos - high * sin, high * cos + low * sin

    query = queries + (token * NUM_HEADS + heads) * 2 * HALF + dims
    store_halves(query, low, high, inside & is_query, HALF)
    entry = (slot * NUM_KV_HEADS + heads - NUM_HEADS) * 2 * HALF + dims
    is_cached = inside & (slot >= 0) & ~is_query
    store_halves(keys + entry, low, high, is_cached & ~is_value, HALF)
    value = values + entry - NUM_KV_HEADS * 2 * HALF
    store_halves(value, raw_low, raw_high, is_cached & is_value, HALF)


@triton.jit
def _load_scale(query_norm, key_norm, is_query, mask):
    return tl.where(is_query, tl.load(query_norm, mask, 0.0), tl.load(key_norm, mask, 0.0))


@triton.jit
def store_halves(target, low, high, mask, HALF: tl.constexpr):
    store_saturated(target, low, mask)
    store_saturated(target + HALF, high, mask)


@triton.jit
def store_saturated(target, values, mask):
    if target.dtype.element_ty.is_fp8():
        values = tl.clamp(values, -LARGEST_FP8, LARGEST_FP8, tl.PropagateNan.ALL)
    tl.store(target, values, mask)
