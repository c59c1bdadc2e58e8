"""Drafts that need no model: what followed a request's last tokens when they occurred before."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ops import lookup
from ops.kernels.chip import await_previous, launch
from ops.kernels.tree import find_slots
from ops.tables import RowTables

MAX_MATCH = tl.constexpr(lookup.MAX_MATCH)
END_BITS = tl.constexpr(26)  # a match is one integer: its size, and below that where it ends
BLOCK_SIZE = 2048


def look_up_drafts(rows: Tensor, tables: RowTables, page_size: int) -> Tensor:
    guesses, max_width = torch.empty_like(rows), tables.tree_tokens.shape[1]
    launch(
        _look_up_drafts, (len(rows),), rows, tables, guesses, tables.pages.stride(0), page_size,
        max_width, triton.next_power_of_2(max_width), BLOCK_SIZE, num_warps=8,
    )  # fmt: skip
    return guesses


@triton.jit(do_not_specialize=["page_stride"])
def _look_up_drafts(
    rows, tables, guesses, page_stride, PAGE_SIZE: tl.constexpr, MAX_WIDTH: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAPS)
    row = tl.load(rows + tl.program_id(0))
    pages = tables.pages + row.to(tl.int64) * page_stride
    tree = tables.tree_tokens + row * MAX_WIDTH
    length, root = tl.load(tables.lengths + row), tl.load(tree)
    best = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        is_match = _read(tables.history, pages, ends, ends < length, PAGE_SIZE) == root
        agrees, sizes = is_match, is_match.to(tl.int32)
        for back in tl.static_range(1, MAX_MATCH):  # no load waits for the one before it
            wanted = _read(tables.history, pages, tl.maximum(length - back, 0), True, PAGE_SIZE)
            exists = is_match & (ends >= back)
            agrees &= _read(tables.history, pages, ends - back, exists, PAGE_SIZE) == wanted
            sizes += agrees.to(tl.int32)
        best = tl.maximum(best, tl.where(is_match, sizes << END_BITS | ends, 0))

    end, lanes = tl.max(best) & (2**END_BITS - 1), tl.arange(0, LANES)
    keys = end + 1 + lanes % (length - end)
    drafts = _read(tables.history, pages, keys, keys < length, PAGE_SIZE)
    drafts = tl.where(keys < length, drafts, root)
    tl.store(tree + 1 + lanes, drafts, lanes < MAX_WIDTH - 1)
    tl.store(guesses + tl.program_id(0) + lanes, drafts, lanes == 0)


@triton.jit
def _read(history, pages, keys, mask, PAGE_SIZE: tl.constexpr):
    return tl.load(history + find_slots(pages, keys, mask, PAGE_SIZE), mask, -1)
