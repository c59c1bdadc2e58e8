"""Attention over paged KV, from a work list on the device; see `ops.attention.work`."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ops.attention import work as work_list
from ops.attention.interface import Geometry
from ops.kernels.chip import admit_next, await_previous, launch, prefetch
from ops.kernels.tiles import AttentionTile, divide_heads, merge_tile
from ops.kernels.tree import find_slots, sees
from ops.tables import Places

ITEM_SIZE = tl.constexpr(work_list.ITEM_SIZE)
PREFETCHED_KEYS = tl.constexpr(64)
# Stands for "no score yet". With minus infinity, a query that sees no key would compute inf - inf.
LOWEST = tl.constexpr(-1e30)


class Work(NamedTuple):
    counts: Tensor  # of narrow items, then of wide ones
    first_parts: Tensor  # [num_tokens + 1]: where each token's partial results begin
    items: Tensor
    partials: Tensor  # [max_parts, num_heads, value_dim]
    log_sums: Tensor  # [max_parts, num_heads]: each part's log-sum-exp, in base 2


def attend_items(
    queries: Tensor,
    cache: Tensor,
    outputs: Tensor,
    work: Work,
    places: Places,
    page_table: Tensor,
    geometry: Geometry,
    window: int,
    tile: AttentionTile,
    is_second: bool,
) -> None:
    """Run the items of one kind. A token with a single part is written straight to `outputs`.

    The narrow launch need not wait for a wide one before it, so the two run side by side.
    """
    group, grid = divide_heads(geometry, tile)
    value_dim, tail = geometry.value_dim, geometry.head_dim - geometry.value_dim
    scale = geometry.scale or geometry.head_dim**-0.5
    launch(
        _attend_items, grid,
        queries, cache[0], cache[-1], outputs, *work, places.position, places.num_visible,
        places.tree_mask, places.end, page_table, page_table.stride(0),
        math.log2(math.e) * scale, int(is_second), geometry.num_heads, geometry.num_kv_heads, group,
        value_dim, _pad(value_dim), tail, _pad(tail), geometry.page_size, window,
        geometry.max_width > 1, tile.is_wide, tile.num_queries, tile.num_keys,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip


def merge_parts(outputs: Tensor, work: Work) -> None:
    """Combine the partial results of each token that has several, and zero the padding."""
    num_tokens, num_heads, head_dim = outputs.shape
    heads, parts, num_warps = merge_tile(num_tokens, num_heads, head_dim)
    launch(
        _merge_parts, (num_tokens, triton.cdiv(num_heads, heads)),
        outputs, work.first_parts, work.partials, work.log_sums, num_heads, head_dim,
        triton.next_power_of_2(head_dim), heads, parts, num_warps=num_warps,
    )  # fmt: skip


def _pad(num_dims: int) -> int:
    return int(max(16, triton.next_power_of_2(num_dims)))


@triton.jit(do_not_specialize=["page_stride", "is_second"])
def _attend_items(
    queries, keys, values, outputs, counts, first_parts, items, partials, log_sums,
    positions, num_visibles, tree_masks, ends, page_table, page_stride, scale, is_second,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr, TAIL_DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, HAS_TREES: tl.constexpr, IS_WIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """HEAD_DIM is a value's width. In latent attention a key is its value and then a TAIL."""
    KEY_DIM: tl.constexpr = HEAD_DIM + TAIL
    SLOT_SIZE: tl.constexpr = NUM_KV_HEADS * KEY_DIM
    KEY_BYTES: tl.constexpr = KEY_DIM * (1 if keys.dtype.element_ty.is_fp8() else 2)
    if not IS_WIDE:
        admit_next(OVERLAPS)
    group, lane, num_lanes = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    num_items = tl.load(counts + (1 if IS_WIDE else 0))
    if IS_WIDE:
        items += tl.load(counts) * ITEM_SIZE
    members, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    heads = group * GROUP + members % GROUP
    if TAIL == 0:
        keys += group * HEAD_DIM
        values += group * HEAD_DIM

    # Items come longest first. Dealing them back and forth gives the lanes like totals.
    index, step = lane, 2 * (num_lanes - lane) - 1
    while index < num_items:
        item = items + index * ITEM_SIZE
        first_token, width, start = tl.load(item), tl.load(item + 1), tl.load(item + 3)
        is_member = members // GROUP < width
        if NUM_HEADS % GROUP != 0:
            is_member &= heads < NUM_HEADS
        tokens = first_token + tl.where(is_member, members // GROUP, 0)
        pages = page_table + tl.load(item + 2).to(tl.int64) * page_stride
        position, num_visible = tl.load(positions + tokens), tl.load(num_visibles + tokens)
        tree_mask = tl.load(tree_masks + tokens)
        own_end = tl.minimum(tl.load(item + 4), tl.load(ends + tokens))
        end = tl.max(own_end)
        if WINDOW > 0:
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)
        first_part = tl.load(first_parts + tokens)
        is_whole = tl.load(first_parts + tokens + 1) - first_part == 1
        part = (first_part + tl.load(item + 5)) * NUM_HEADS + heads
        own = tokens * NUM_HEADS + heads
        if OVERLAPS and not IS_WIDE and (index == lane) & (start < end) & (is_second == 0):
            early = tl.minimum(start + tl.arange(0, PREFETCHED_KEYS), end - 1)
            entries = find_slots(pages, early, True, PAGE_SIZE).to(tl.int64) * SLOT_SIZE
            prefetch(keys + entries, KEY_BYTES, 256)
            if TAIL == 0:
                prefetch(values + entries, KEY_BYTES, 256)
        _await_queries(is_second, IS_WIDE, OVERLAPS)

        inside = is_member[:, None] & (dims < HEAD_DIM)
        query = tl.load(_point(queries, own, KEY_DIM) + dims, inside, 0.0, cache_modifier=".cg")
        query_tail = None
        if TAIL > 0:
            tail_dims = HEAD_DIM + tl.arange(0, TAIL_DIMS)[None, :]
            in_tail = is_member[:, None] & (tail_dims < KEY_DIM)
            tails = _point(queries, own, KEY_DIM) + tail_dims
            query_tail = tl.load(tails, in_tail, 0.0, cache_modifier=".cg")
        highest = tl.full((QUERIES,), LOWEST, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, DIMS), tl.float32)
        if IS_WIDE and WINDOW == 0:  # first the blocks that every query sees whole
            num_open = tl.maximum(tl.minimum(end, tl.min(num_visible)) - start, 0) // KEYS * KEYS
            highest, total, mixed = _attend_keys(
                query, query_tail, highest, total, mixed, keys, values, pages, start,
                start + num_open, scale, position, num_visible, tree_mask, own_end, SLOT_SIZE,
                HEAD_DIM, TAIL, PAGE_SIZE, WINDOW, HAS_TREES, KEYS, IS_MASKED=False,
            )  # fmt: skip
            start += num_open
        highest, total, mixed = _attend_keys(
            query, query_tail, highest, total, mixed, keys, values, pages, start, end, scale,
            position, num_visible, tree_mask, own_end, SLOT_SIZE, HEAD_DIM, TAIL, PAGE_SIZE,
            WINDOW, HAS_TREES, KEYS, IS_MASKED=True,
        )  # fmt: skip

        total = tl.where(total == 0, 1.0, total)
        result = (mixed * (1 / total)[:, None]).to(query.dtype)
        tl.store(_point(outputs, own, HEAD_DIM) + dims, result, inside & is_whole[:, None])
        tl.store(_point(partials, part, HEAD_DIM) + dims, result, inside & ~is_whole[:, None])
        tl.store(log_sums + part, highest + tl.log2(total), is_member & ~is_whole)
        index += step
        step = 2 * num_lanes - step

    _await_queries(is_second, IS_WIDE, OVERLAPS)  # for a program without items
    if (group == 0) & (lane == num_lanes - 1):
        await_previous(OVERLAPS)  # the merge waits only for this launch, which so ends last


@triton.jit
def _await_queries(is_second, IS_WIDE: tl.constexpr, OVERLAPS: tl.constexpr):
    """A wide launch admits the narrow one only once the queries and keys are written."""
    if is_second == 0:
        await_previous(OVERLAPS)
    if IS_WIDE:
        admit_next(OVERLAPS)


@triton.jit
def _point(table, indices, ROW_SIZE: tl.constexpr):
    return table + indices.to(tl.int64)[:, None] * ROW_SIZE


@triton.jit
def _load_rows(starts, exists, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)[None, :]
    inside = exists[:, None] if BLOCK == SIZE else exists[:, None] & (dims < SIZE)
    return tl.load(starts + dims, inside, 0.0)


@triton.jit
def _attend_keys(
    query, query_tail, highest, total, mixed, keys, values, pages, start, end, scale,
    position, num_visible, tree_mask, own_end,
    SLOT_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, TAIL: tl.constexpr, PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, HAS_TREES: tl.constexpr, KEYS: tl.constexpr, IS_MASKED: tl.constexpr,
):  # fmt: skip
    """Fold a range of keys into the running softmax. No slot past `end` is read."""
    DIMS: tl.constexpr = query.shape[1]
    for first in range(start, end, KEYS):
        indices = first + tl.arange(0, KEYS)
        exists = indices < end if IS_MASKED else tl.full((KEYS,), True, tl.int1)
        slots = find_slots(pages, indices, exists, PAGE_SIZE)
        key = _load_rows(_point(keys, slots, SLOT_SIZE), exists, HEAD_DIM, DIMS).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            tails = _point(keys, slots, SLOT_SIZE) + HEAD_DIM
            tail = _load_rows(tails, exists, TAIL, query_tail.shape[1]).to(query.dtype)
            scores = tl.dot(query_tail, tl.trans(tail), scores, input_precision="ieee")
        if IS_MASKED:
            seen = indices[None, :] < own_end[:, None]
            if HAS_TREES:
                seen &= sees(indices[None, :], num_visible[:, None], tree_mask[:, None])
            if WINDOW > 0:
                seen &= indices[None, :] > position[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        highest, total = new_highest, total * decay + tl.sum(weights, 1)
        if TAIL > 0:
            value = key
        else:
            value = _load_rows(_point(values, slots, SLOT_SIZE), exists, HEAD_DIM, DIMS)
            value = value.to(query.dtype)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
    return highest, total, mixed


@triton.jit
def _merge_parts(
    outputs, first_parts, partials, log_sums,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    HEADS: tl.constexpr, PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    admit_next(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    start, end = tl.load(first_parts + token), tl.load(first_parts + token + 1)
    heads, dims = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIMS)
    inside = (heads < NUM_HEADS)[:, None] & (dims < HEAD_DIM)[None, :]
    await_previous(OVERLAPS)
    if end - start != 1:
        highest = tl.full((HEADS,), LOWEST, tl.float32)
        total = tl.zeros((HEADS,), tl.float32)
        mixed = tl.zeros((HEADS, DIMS), tl.float32)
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
        target = outputs + (token * NUM_HEADS + heads[:, None]) * HEAD_DIM + dims[None, :]
        tl.store(target, mixed / tl.where(total == 0, 1.0, total)[:, None], inside)
