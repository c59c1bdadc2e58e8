"""Attention over paged KV, from a work list on the device; see `ops.attention.work`.

Invariant attention has a SPLIT; see `ops.attention.splits`. Its tiles differ in shape, so nothing
may be left to the compiler: it fuses only what `tl.fma` does, and sums across keys are in integers.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ops.attention import splits
from ops.attention import work as work_list
from ops.attention.interface import Geometry
from ops.kernels.chip import admit_next, await_previous, launch, prefetch
from ops.kernels.merge import LOWEST, Work, fold
from ops.kernels.tiles import AttentionTile, divide_heads
from ops.kernels.tree import find_slots, follow_path, sees
from ops.tables import Places

ITEM_SIZE = tl.constexpr(work_list.ITEM_SIZE)
PREFETCHED_KEYS = tl.constexpr(64)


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
        geometry.max_width, splits.SPLIT_KEYS * geometry.is_invariant,
        tile.is_wide, tile.num_queries, tile.num_keys, num_warps=tile.num_warps,
        num_stages=tile.num_stages, enable_fp_fusion=not geometry.is_invariant,
    )  # fmt: skip


def _pad(num_dims: int) -> int:
    return int(max(16, triton.next_power_of_2(num_dims)))


@triton.jit(do_not_specialize=["page_stride", "is_second"])
def _attend_items(
    queries, keys, values, outputs, counts, first_parts, items, partials, log_sums,
    positions, num_visibles, tree_masks, ends, page_table, page_stride, scale, is_second,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr, TAIL_DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, MAX_WIDTH: tl.constexpr, SPLIT: tl.constexpr,
    IS_WIDE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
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
        own_end = tl.minimum(tl.load(item + 4), position + 1 if SPLIT else tl.load(ends + tokens))
        end = tl.max(own_end)
        if WINDOW > 0:
            first_seen = tl.min(position) - WINDOW + 1
            start = tl.maximum(start, first_seen // KEYS * KEYS if SPLIT else first_seen)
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
        sight = position, num_visible, tree_mask, own_end
        if SPLIT == 0:
            result, log_sum = _attend_range(
                query, query_tail, keys, values, pages, start, end, scale, sight, SLOT_SIZE,
                HEAD_DIM, TAIL, PAGE_SIZE, WINDOW, MAX_WIDTH, SPLIT, KEYS, IS_WIDE,
            )  # fmt: skip
        else:
            result = tl.zeros((QUERIES, DIMS), tl.float32)
            log_sum = tl.full((QUERIES,), LOWEST, tl.float32)
            for first in range(start // SPLIT * SPLIT, end, SPLIT):
                more, more_log_sum = _attend_range(
                    query, query_tail, keys, values, pages, tl.maximum(first, start),
                    tl.minimum(first + SPLIT, end), scale, sight, SLOT_SIZE,
                    HEAD_DIM, TAIL, PAGE_SIZE, WINDOW, MAX_WIDTH, SPLIT, KEYS, IS_WIDE,
                )  # fmt: skip
                result, log_sum = fold(result, log_sum, more, more_log_sum)

        result = result.to(partials.dtype.element_ty)
        tl.store(_point(outputs, own, HEAD_DIM) + dims, result, inside & is_whole[:, None])
        tl.store(_point(partials, part, HEAD_DIM) + dims, result, inside & ~is_whole[:, None])
        tl.store(log_sums + part, log_sum, is_member & ~is_whole)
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
def _attend_range(
    query, query_tail, keys, values, pages, start, end, scale, sight,
    SLOT_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, TAIL: tl.constexpr, PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, MAX_WIDTH: tl.constexpr, SPLIT: tl.constexpr, KEYS: tl.constexpr,
    IS_WIDE: tl.constexpr,
):  # fmt: skip
    """The result over these keys alone, and its log-sum-exp."""
    highest = tl.full((query.shape[0],), LOWEST, tl.float32)
    total, mixed = tl.zeros_like(highest), tl.zeros(query.shape, tl.float32)
    if IS_WIDE and WINDOW == 0:  # first the blocks that every query sees whole
        _, num_visible, _, _ = sight
        num_open = tl.maximum(tl.minimum(end, tl.min(num_visible)) - start, 0) // KEYS * KEYS
        highest, total, mixed = _attend_keys(
            query, query_tail, highest, total, mixed, keys, values, pages, start, start + num_open,
            scale, sight, SLOT_SIZE, HEAD_DIM, TAIL, PAGE_SIZE, WINDOW, 1, SPLIT, KEYS,
            IS_MASKED=False,
        )  # fmt: skip
        start += num_open
    highest, total, mixed = _attend_keys(
        query, query_tail, highest, total, mixed, keys, values, pages, start, end,
        scale, sight, SLOT_SIZE, HEAD_DIM, TAIL, PAGE_SIZE, WINDOW,
        1 if SPLIT and IS_WIDE else MAX_WIDTH, SPLIT, KEYS, IS_MASKED=True,
    )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)
    return mixed * (1 / total)[:, None], highest + tl.log2(total)


@triton.jit
def _attend_keys(
    query, query_tail, highest, total, mixed, keys, values, pages, start, end, scale, sight,
    SLOT_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, TAIL: tl.constexpr, PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, MAX_WIDTH: tl.constexpr, SPLIT: tl.constexpr, KEYS: tl.constexpr,
    IS_MASKED: tl.constexpr,
):  # fmt: skip
    """Fold a range of keys into the running softmax. No slot past `end` is read.

    With a SPLIT the range is of positions, and a tree's node is alone in its tile.
    """
    DIMS: tl.constexpr = query.shape[1]
    position, num_visible, tree_mask, own_end = sight
    if SPLIT and MAX_WIDTH > 1:
        root, path = tl.max(num_visible), tl.max(tree_mask)
    for first in range(start, end, KEYS):
        indices = first + tl.arange(0, KEYS)
        exists = indices < end if IS_MASKED else tl.full((KEYS,), True, tl.int1)
        own = follow_path(indices, root, path, MAX_WIDTH) if SPLIT and MAX_WIDTH > 1 else indices
        slots = find_slots(pages, own, exists, PAGE_SIZE)
        key = _load_rows(_point(keys, slots, SLOT_SIZE), exists, HEAD_DIM, DIMS).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            tails = _point(keys, slots, SLOT_SIZE) + HEAD_DIM
            tail = _load_rows(tails, exists, TAIL, query_tail.shape[1]).to(query.dtype)
            tail_scores = tl.dot(query_tail, tl.trans(tail), input_precision="ieee")
            # Where Triton sees one product feed another, it gives each warp queries of its own, and
            # eight warps compute the scores of 64 twice. The fma and the dead branch hide that.
            scores = tl.fma(tail_scores, 1.0, scores)
            if scale < 0:
                scores = -scores
        if IS_MASKED:
            seen = indices[None, :] < own_end[:, None]
            if MAX_WIDTH > 1 and not SPLIT:
                seen &= sees(indices[None, :], num_visible[:, None], tree_mask[:, None])
            if WINDOW > 0:
                seen &= indices[None, :] > position[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
        if SPLIT:
            weights = tl.exp2(tl.fma(scores, scale, -new_highest[:, None]))
        else:
            weights = tl.exp2(scores * scale - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        highest = new_highest
        total = total * decay + (_sum_exactly(weights) if SPLIT else tl.sum(weights, 1))
        if TAIL > 0:
            value = key
        else:
            value = _load_rows(_point(values, slots, SLOT_SIZE), exists, HEAD_DIM, DIMS)
            value = value.to(query.dtype)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
    return highest, total, mixed


@triton.jit
def _sum_exactly(weights):
    """Of each row's values from 0 to 1. Adding 1 turns a mantissa into a fixed-point number."""
    units = (weights + 1).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23
