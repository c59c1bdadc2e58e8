"""Cuts a step's attention into items whose results do not depend on the step.

Keys are split at every multiple of SPLIT_KEYS, and a token's splits are folded together from first
to last. Only its first item can do some of that folding, so each later item is a single split.
Who else is in an item's tile changes nothing, so shared prefixes are still read once.
"""

import numpy as np

from ops.attention import work
from ops.attention.interface import Ints, Spans
from ops.attention.work import MAX_EXTRA_PARTS, Runs, Tiles, Tiling, expand, select
from ops.tables import MAX_TREE_WIDTH

SPLIT_KEYS = 256


def find_runs(
    spans: Spans, first_keys: Ints, max_narrow_width: int, min_saving: int, max_tree_width: int
) -> Runs:
    """As `work.find_runs`. A row that may be a tree shares its trunk, and then parts into nodes."""
    spans, first_keys = spans._replace(shared=_round_down(spans.shared)), _round_down(first_keys)
    prefixes, own = work.find_prefixes(spans, first_keys, min_saving)
    while prefixes and _count_later_parts(prefixes[0], spans) > MAX_EXTRA_PARTS:
        is_long = spans.shared > 2 * prefixes[0].end_key.min()  # which leaves fewer keys after it
        spans = spans._replace(shared=spans.shared * is_long)
        prefixes, own = work.find_prefixes(spans, first_keys, min_saving)
    is_tree = (spans.width > 1) & (spans.width <= max_tree_width)
    runs = work.divide_rows(prefixes, select(own, ~is_tree), max_narrow_width)
    if not is_tree.any():
        return runs
    trees = select(own, is_tree)
    # The host's length may be ahead of the true one by a tree.
    forks = np.maximum(_round_down(trees.end_key - MAX_TREE_WIDTH), trees.first_key)
    trunks = work.keep_seeing(trees._replace(end_key=forks))
    tree, node = expand(trees.width)
    start, width, row, fork, length = select(trees._replace(first_key=forks), tree)
    nodes = Tiles(start + node, np.ones_like(width), row, fork, length + node + 1)
    streams = Tiles(*np.concatenate([runs.streams, nodes], axis=1, dtype=np.int32))
    return Runs(prefixes + trunks, runs.chunks, streams)


def split_keys(layers: list[Tiles], tiling: Tiling, num_parts: Ints) -> list[Ints]:
    """As `work.split_keys`. A first item is a lane's fair share, or more if parts would run out."""
    _, width, _, first_key, end_key = np.concatenate(layers, axis=1)
    num_splits = _count_splits(first_key, end_key)
    most = -(-int(num_splits.sum()) // tiling.num_lanes)
    while np.maximum(num_splits - most, 0) @ width > MAX_EXTRA_PARTS // 2:
        most *= 2
    items = []
    for tiles in layers:
        num_splits = _count_splits(tiles.first_key, tiles.end_key)
        num_folded = np.where(num_parts[tiles.start] == 0, np.minimum(num_splits, most), 1)
        tile, part = expand(1 + num_splits - num_folded)
        ends = tiles.first_key[tile] + (num_folded[tile] + part) * SPLIT_KEYS
        firsts = np.where(part > 0, ends - SPLIT_KEYS, tiles.first_key[tile])
        items.append(work.make_items(tiles, tile, part, firsts, ends, num_parts))
    return items


def _count_later_parts(outermost: Tiles, spans: Spans) -> int:
    """At most those that follow the outermost prefixes, none of which can be folded."""
    run = np.searchsorted(outermost.start, spans.start, side="right") - 1
    is_sharing = (run >= 0) & (spans.start < (outermost.start + outermost.width)[run])
    num_splits = _count_splits(outermost.end_key[run], spans.length + spans.width)
    return int((num_splits * spans.width)[is_sharing].sum())


def _count_splits(first_key: Ints, end_key: Ints) -> Ints:
    return -(-(end_key - first_key) // SPLIT_KEYS)


def _round_down(keys: Ints) -> Ints:
    return keys & -SPLIT_KEYS
