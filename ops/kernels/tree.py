"""The two ends of a step: placing its tokens in their rows, and keeping those that were right."""

import triton
import triton.language as tl
from torch import Tensor

from ops import tables as ops_tables
from ops.kernels.chip import await_previous, launch
from ops.tables import Nodes, Places, RowTables

NO_TOKEN = tl.constexpr(ops_tables.NO_TOKEN)
TOKENS_PER_PROGRAM = 128


def place_tokens(inputs: Tensor, tables: RowTables, page_size: int, places: Places) -> None:
    num_tokens = inputs.shape[1]
    launch(
        _place_tokens, (triton.cdiv(num_tokens, TOKENS_PER_PROGRAM),), inputs, num_tokens, tables,
        places, tables.pages.stride(0), page_size, tables.tree_tokens.shape[1], TOKENS_PER_PROGRAM,
    )  # fmt: skip


def accept_samples(
    samples: Tensor, nodes: Nodes, places: Places, tables: RowTables, accepted: Tensor
) -> None:
    max_width = tables.tree_tokens.shape[1]
    launch(
        _accept_samples, (len(samples),), samples, nodes, places, tables, accepted,
        max_width, triton.next_power_of_2(max_width), num_warps=1,
    )  # fmt: skip


def compact_cache(cache: Tensor, nodes: Nodes, places: Places, accepted: Tensor) -> None:
    halves = cache.flatten(0, 1).flatten(2)
    slot_size = halves.shape[2]
    launch(
        _compact_cache, (len(accepted), len(halves)), halves, nodes, places, accepted,
        halves.stride(0), slot_size, triton.next_power_of_2(slot_size),
    )  # fmt: skip


@triton.jit
def find_slots(pages, indices, mask, PAGE_SIZE: tl.constexpr):
    indices = indices.to(tl.uint32)  # spares the division its care for signs
    page = tl.load(pages + indices // PAGE_SIZE, mask, 0)
    return page * PAGE_SIZE + (indices % PAGE_SIZE).to(tl.int32)


@triton.jit
def sees(keys, num_visible, tree_mask):
    bit = tl.minimum(tl.maximum(keys - num_visible, 0), 31)
    return (keys < num_visible) | ((tree_mask >> bit) & 1 != 0)


@triton.jit
def follow_path(positions, num_visible, tree_mask, MAX_WIDTH: tl.constexpr):
    """The keys at a token's positions, which step over the nodes that are not its ancestors."""
    keys, others = positions, tl.where(tree_mask == 0, 0, ~tree_mask)
    for node in tl.static_range(1, MAX_WIDTH - 1):
        keys += (others >> node & 1) * (keys >= num_visible + node).to(tl.int32)
    return keys


@triton.jit(do_not_specialize=["num_tokens", "page_stride"])
def _place_tokens(
    inputs, num_tokens, tables, places, page_stride,
    PAGE_SIZE: tl.constexpr, MAX_WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAPS)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < num_tokens
    row = tl.load(inputs + index, inside, -1)
    is_live = row >= 0
    offset = tl.load(inputs + num_tokens + index, is_live, 0)
    given = tl.load(inputs + 2 * num_tokens + index, is_live, 0)
    in_tree = given == NO_TOKEN
    length = tl.load(tables.lengths + row, is_live, 0)
    key = length + offset
    drafted = tl.load(tables.tree_tokens + row * MAX_WIDTH + offset, in_tree, 0)
    token = tl.where(in_tree, drafted, given)
    slot = find_slots(tables.pages + row.to(tl.int64) * page_stride, key, is_live, PAGE_SIZE)

    node, depth = tl.where(in_tree, offset, 0), tl.zeros_like(offset)
    mask = in_tree.to(tl.int32) << node
    for _ in range(MAX_WIDTH - 1):
        depth += (node > 0).to(tl.int32)
        node = tl.load(tables.tree_parents + row * MAX_WIDTH + node, node > 0, 0)
        mask |= in_tree.to(tl.int32) << node

    end = tl.where(is_live, key + 1, 0)
    tl.store(places.row + index, row, inside)
    tl.store(places.token + index, token, inside)
    tl.store(places.position + index, tl.where(in_tree, length + depth, key), inside)
    tl.store(places.slot + index, tl.where(is_live, slot, -1), inside)
    tl.store(places.num_visible + index, tl.where(in_tree, length, end), inside)
    tl.store(places.tree_mask + index, mask, inside)
    tl.store(places.end + index, end, inside)
    tl.store(tables.history + slot, token, is_live)


@triton.jit
def _accept_samples(
    samples, nodes, places, tables, accepted,
    MAX_WIDTH: tl.constexpr, LANES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAPS)
    root = tl.program_id(0)
    width, place = tl.load(nodes.tree_width + root), tl.load(nodes.place + root)
    if width > 0:
        row, lanes = tl.load(places.row + place), tl.arange(0, LANES)
        token, last, length = tl.load(samples + root), width * 0, width * 0 + 1
        path, tokens = tl.zeros_like(lanes), tl.zeros_like(lanes) + token
        for node in range(1, width):
            is_child = tl.load(tables.tree_parents + row * MAX_WIDTH + node) == last
            if is_child & (tl.load(tables.tree_tokens + row * MAX_WIDTH + node) == token):
                tl.store(tables.history + tl.load(places.slot + place + length), token)
                token, last = tl.load(samples + root + node), node + width * 0
                path = tl.where(lanes == length, last, path)
                tokens = tl.where(lanes == length, token, tokens)
                length += 1
        is_kept = (lanes < length) & (token != NO_TOKEN)
        pairs = accepted + (root + lanes) * 2
        tl.store(pairs, tl.where(is_kept, root + path, NO_TOKEN), lanes < width)
        tl.store(pairs + 1, tl.where(is_kept, tokens, NO_TOKEN), lanes < width)
        tl.store(tables.lengths + row, tl.load(places.position + place) + length)
        tl.store(tables.tree_tokens + row * MAX_WIDTH, tl.maximum(token, 0))


@triton.jit
def _compact_cache(
    halves, nodes, places, accepted, half_stride,
    SLOT_SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """In the path's order, a move never overwrites the source of a later one."""
    await_previous(OVERLAPS)
    root, columns = tl.program_id(0), tl.arange(0, BLOCK)
    entries = halves + tl.program_id(1).to(tl.int64) * half_stride + columns
    slots = places.slot + tl.load(nodes.place + root)
    for depth in range(1, tl.load(nodes.tree_width + root)):
        node = tl.load(accepted + (root + depth) * 2) - root
        if node > depth:
            source, target = tl.load(slots + node).to(tl.int64), tl.load(slots + depth).to(tl.int64)
            entry = tl.load(entries + source * SLOT_SIZE, columns < SLOT_SIZE)
            tl.store(entries + target * SLOT_SIZE, entry, columns < SLOT_SIZE)
            tl.debug_barrier()
