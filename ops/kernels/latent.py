"""What latent attention does between its products: norms, rotation and the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from ops.kernels.chip import admit_next, await_previous, launch
from ops.kernels.norm import sum_parts
from ops.kernels.rope import store_halves, store_saturated
from ops.latent import LatentNorms
from ops.tables import Places

HEADS_PER_PROGRAM = 8


def store_latents(
    parts: Tensor,
    norms: LatentNorms,
    cos_sin: Tensor,
    is_interleaved: bool,
    places: Places,
    cache: Tensor,
) -> Tensor | None:
    num_parts, num_tokens, width = parts.shape
    rank, latent_dim, half = width - cache.shape[3], len(norms.key), cos_sin.shape[2]
    queries = norms.key.new_empty((num_tokens, rank)) if rank else None
    launch(
        _store_latents, (num_tokens, 2 if rank else 1),
        parts, *norms, cos_sin, places.position, places.slot, queries, cache,
        rank, next_power_of_2(rank), latent_dim, next_power_of_2(latent_dim),
        half, next_power_of_2(half), is_interleaved, num_parts,
    )  # fmt: skip
    return queries


def split_queries(
    parts: Tensor, cos_sin: Tensor, is_interleaved: bool, places: Places, rotary: Tensor
) -> Tensor:
    num_tokens, num_heads, rotary_dim = rotary.shape
    content_dim, half = parts.shape[2] // num_heads - rotary_dim, rotary_dim // 2
    content = rotary.new_empty((num_tokens, num_heads, content_dim))
    launch(
        _split_queries, (num_tokens, triton.cdiv(num_heads, HEADS_PER_PROGRAM)),
        parts, cos_sin, places.position, content, rotary, rotary.stride(1),
        num_heads, HEADS_PER_PROGRAM, content_dim, next_power_of_2(content_dim),
        half, next_power_of_2(half), is_interleaved, len(parts),
    )  # fmt: skip
    return content


@triton.jit
def _store_latents(
    parts, query_norm, key_norm, eps, cos_sin, positions, slots, queries, cache,
    RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, IS_INTERLEAVED: tl.constexpr,
    NUM_PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A token's first program does its key, and a second its query."""
    admit_next(OVERLAPS)
    KEY_DIM: tl.constexpr = LATENT + 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    row, stride = parts + token * (RANK + KEY_DIM), tl.num_programs(0) * (RANK + KEY_DIM)
    if tl.program_id(1) == 0:
        slot, dims = tl.load(slots + token).to(tl.int64), tl.arange(0, HALF_BLOCK)
        entry, is_live = cache + slot * KEY_DIM, slot >= 0
        cos, sin = _load_angles(cos_sin, tl.load(positions + token), dims, HALF)
        _await_and_norm(
            row + RANK, stride, key_norm, eps, entry, is_live, LATENT, LATENT_BLOCK, NUM_PARTS,
            OVERLAPS,
        )  # fmt: skip
        low, high = _rotate(
            row + RANK + LATENT, stride, dims, dims < HALF, cos, sin, HALF, IS_INTERLEAVED,
            NUM_PARTS,
        )  # fmt: skip
        store_halves(entry + LATENT + dims, low, high, is_live & (dims < HALF), HALF)
    elif RANK > 0:
        query = queries + token * RANK
        _await_and_norm(
            row, stride, query_norm, eps, query, True, RANK, RANK_BLOCK, NUM_PARTS, OVERLAPS
        )


@triton.jit
def _split_queries(
    parts, cos_sin, positions, content, rotary, ROTARY_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr, HEADS: tl.constexpr, CONTENT: tl.constexpr, BLOCK: tl.constexpr,
    HALF: tl.constexpr, HALF_BLOCK: tl.constexpr, IS_INTERLEAVED: tl.constexpr,
    NUM_PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    HEAD_DIM: tl.constexpr = CONTENT + 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    columns, dims = tl.arange(0, BLOCK)[None, :], tl.arange(0, HALF_BLOCK)[None, :]
    cos, sin = _load_angles(cos_sin, tl.load(positions + token), dims, HALF)
    await_previous(OVERLAPS)

    own, stride = token * NUM_HEADS + heads, tl.num_programs(0) * NUM_HEADS * HEAD_DIM
    rows = parts + own * HEAD_DIM
    stays, turns = (heads < NUM_HEADS) & (columns < CONTENT), (heads < NUM_HEADS) & (dims < HALF)
    summed = sum_parts(rows + columns, stays, stride, NUM_PARTS)
    low, high = _rotate(
        rows + CONTENT, stride, dims, turns, cos, sin, HALF, IS_INTERLEAVED, NUM_PARTS
    )
    tl.store(content + own * CONTENT + columns, summed, stays)
    store_halves(rotary + own * ROTARY_STRIDE + dims, low, high, turns, HALF)


@triton.jit
def _await_and_norm(
    source, stride, weight, eps, target, is_live,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, NUM_PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    await_previous(OVERLAPS)
    x = sum_parts(source + columns, columns < WIDTH, stride, NUM_PARTS)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale
    store_saturated(target + columns, normed, (columns < WIDTH) & is_live)


@triton.jit
def _load_angles(cos_sin, position, dims, HALF: tl.constexpr):
    angles = cos_sin + position * 2 * HALF + dims
    return tl.load(angles, dims < HALF, 0.0), tl.load(angles + HALF, dims < HALF, 0.0)


@triton.jit
def _rotate(
    source, stride, dims, inside, cos, sin,
    HALF: tl.constexpr, IS_INTERLEAVED: tl.constexpr, NUM_PARTS: tl.constexpr,
):  # fmt: skip
    source += 2 * dims if IS_INTERLEAVED else dims
    low = sum_parts(source, inside, stride, NUM_PARTS)
    high = sum_parts(source + (1 if IS_INTERLEAVED else HALF), inside, stride, NUM_PARTS)
    return low * cos - high * sin, high * cos + low * sin
