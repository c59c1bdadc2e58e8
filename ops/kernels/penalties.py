"""Penalties and biases, applied to logits in place."""

import triton
import triton.language as tl
from torch import Tensor

from ops.kernels.chip import await_previous, launch
from ops.kernels.tree import find_slots, sees
from ops.tables import Nodes, Places, RowTables, SamplingTables

BLOCK_SIZE = 1024


def adjust_logits(
    logits: Tensor,
    nodes: Nodes,
    places: Places,
    tables: RowTables,
    settings: SamplingTables,
    page_size: int,
    counts: Tensor,
) -> None:
    launch(
        _adjust_logits, (min(len(logits), len(counts)),), logits, *logits.shape, nodes, places,
        tables, settings, counts, tables.pages.stride(0), settings.bias_tokens.stride(0),
        page_size, BLOCK_SIZE, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_nodes", "page_stride"])
def _adjust_logits(
    logits, num_nodes, vocab_size, nodes, places, tables, settings, counts, page_stride,
    bias_stride, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAPS)
    counts += tl.program_id(0) * vocab_size
    for node in range(tl.program_id(0), num_nodes, tl.num_programs(0)):
        place = tl.load(nodes.place + node)
        row = tl.load(places.row + place)
        own = logits + tl.cast(node, tl.int64) * vocab_size
        pages = tables.pages + row.to(tl.int64) * page_stride
        _penalize(
            own, counts, pages, tables.history, places, place, settings, row, PAGE_SIZE, BLOCK
        )
        tokens = settings.bias_tokens + row * bias_stride
        values = settings.bias_values + row * bias_stride
        num_biases = tl.load(settings.num_biases + row)
        _add_biases(own, tokens, values, num_biases, BLOCK)
        if tl.load(places.position + place) + 1 < tl.load(settings.min_length + row):
            num_stops = tl.load(settings.num_stops + row)
            _add_biases(own, tokens + num_biases, values + num_biases, num_stops, BLOCK)


@triton.jit
def _penalize(
    logits, counts, pages, history, places, place, settings, row,
    PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Count the output's tokens, then let one occurrence of each take its count and apply it."""
    repetition = tl.load(settings.repetition_penalty + row)
    frequency = tl.load(settings.frequency_penalty + row)
    presence = tl.load(settings.presence_penalty + row)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        start, end = tl.load(settings.prompt_length + row), tl.load(places.end + place)
        num_visible = tl.load(places.num_visible + place)
        tree_mask = tl.load(places.tree_mask + place)
        for is_applying in tl.static_range(2):
            for first in range(start, end, BLOCK):
                keys = first + tl.arange(0, BLOCK)
                on_path = (keys < end) & sees(keys, num_visible, tree_mask)
                tokens = tl.load(history + find_slots(pages, keys, on_path, PAGE_SIZE), on_path, 0)
                if is_applying:
                    count = tl.atomic_xchg(counts + tokens, 0, on_path, sem="relaxed")
                    is_chosen = on_path & (count > 0)
                    seen = tl.load(logits + tokens, is_chosen, 0.0)
                    seen = tl.where(seen > 0, seen / repetition, seen * repetition)
                    tl.store(logits + tokens, seen - (count * frequency + presence), is_chosen)
                else:
                    tl.atomic_add(counts + tokens, 1, on_path, sem="relaxed")
            tl.debug_barrier()


@triton.jit
def _add_biases(logits, tokens, values, count, BLOCK: tl.constexpr):
    for first in range(0, count, BLOCK):
        entries = first + tl.arange(0, BLOCK)
        exists = entries < count
        target = logits + tl.load(tokens + entries, exists, 0)
        tl.store(target, tl.load(target, exists) + tl.load(values + entries, exists), exists)
    tl.debug_barrier()
