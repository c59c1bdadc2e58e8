"""Combines attention's partial results, each over some of a token's keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops.kernels.chip import admit_next, await_previous, launch
from ops.kernels.tiles import merge_tile

# Stands for "no score yet". With minus infinity, a query that sees no key would compute inf - inf.
LOWEST = tl.constexpr(-1e30)


class Work(NamedTuple):
    counts: Tensor  # of narrow items, then of wide ones
    first_parts: Tensor  # [num_tokens + 1]: where each token's partial results begin
    items: Tensor
    partials: Tensor  # [max_parts, num_heads, value_dim]
    log_sums: Tensor  # [max_parts, num_heads]: each part's log-sum-exp, in base 2


def merge_parts(outputs: Tensor, work: Work, is_invariant: bool) -> None:
    """Combine the partial results of each token that has several, and zero the padding."""
    num_tokens, num_heads, head_dim = outputs.shape
    heads, parts, num_warps = merge_tile(num_tokens, num_heads, head_dim)
    launch(
        _merge_parts, (num_tokens, triton.cdiv(num_heads, heads)),
        outputs, work.first_parts, work.partials, work.log_sums, num_heads, head_dim,
        triton.next_power_of_2(head_dim), heads, parts, is_invariant, num_warps=num_warps,
        enable_fp_fusion=not is_invariant,
    )  # fmt: skip


@triton.jit
def fold(result, log_sum, more, more_log_sum):
    """Two results, [*, head_dim], as one. One without keys leaves the other's bits as they are."""
    highest = tl.maximum(log_sum, more_log_sum)
    weight, more_weight = tl.exp2(log_sum - highest), tl.exp2(more_log_sum - highest)
    total = weight + more_weight
    result = result * (weight / total)[:, None] + more * (more_weight / total)[:, None]
    return result, highest + tl.log2(total)


@triton.jit
def _merge_parts(
    outputs, first_parts, partials, log_sums,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    HEADS: tl.constexpr, PARTS: tl.constexpr, IS_INVARIANT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    start, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)
    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)
    inside = (heads < NUM_HEADS)[:, None] & (dims < HEAD_DIM)[None, :]
    await_previous(OVERLAPS)
    if end - start != 1:
        if IS_INVARIANT:
            result = _merge_in_order(
                partials, log_sums, start, end, heads, dims, inside, NUM_HEADS, HEAD_DIM, PARTS
            )
        else:
            result = _merge_together(
                partials, log_sums, start, end, heads, dims, inside, NUM_HEADS, HEAD_DIM, PARTS
            )
        target = outputs + (token * NUM_HEADS + heads[:, None]) * HEAD_DIM + dims[None, :]
        tl.store(target, result, inside)


@triton.jit
def _merge_together(
    partials, log_sums, start, end, heads, dims, inside,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    highest = tl.full(heads.shape, LOWEST, tl.float32)
    total, mixed = tl.zeros(heads.shape, tl.float32), tl.zeros(inside.shape, tl.float32)
    for first in range(start, end, PARTS):
        parts = first + tl.arange(0, PARTS)
        entries = parts.to(tl.int64)[:, None] * NUM_HEADS + heads[None, :]
        exists = (parts < end)[:, None] & (heads < NUM_HEADS)[None, :]
        log_sum = tl.load(log_sums + entries, exists, float("-inf"))
        partial = tl.load(
            partials + entries[:, :, None] * HEAD_DIM + dims[None, None, :],
            exists[:, :, None] & inside[None, :, :], 0.0,
        )  # fmt: skip
        new_highest = tl.maximum(highest, tl.max(log_sum, 0))
        weights, decay = tl.exp2(log_sum - new_highest[None, :]), tl.exp2(highest - new_highest)
        highest, total = new_highest, total * decay + tl.sum(weights, 0)
        mixed = mixed * decay[:, None] + tl.sum(weights[:, :, None] * partial, 0)
    return mixed / tl.where(total == 0, 1.0, total)[:, None]


@triton.jit
def _merge_in_order(
    partials, log_sums, start, end, heads, dims, inside,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    result, log_sum = tl.zeros(inside.shape, tl.float32), tl.full(heads.shape, LOWEST, tl.float32)
    for first in range(start, end, PARTS):
        for offset in tl.static_range(PARTS):  # so that their loads overlap
            entries = tl.cast(first + offset, tl.int64) * NUM_HEADS + heads
            exists = first + offset < end
            more_log_sum = tl.load(log_sums + entries, exists & (heads < NUM_HEADS), LOWEST)
            more = tl.load(partials + entries[:, None] * HEAD_DIM + dims, exists & inside, 0.0)
            result, log_sum = fold(result, log_sum, more, more_log_sum)
    return result
