"""Attention by our Triton kernels, which read their work from the device and so fit in a graph."""

import numpy as np
import torch
from torch import Tensor

from ops.attention.interface import Attend, Geometry, Plan, Spans
from ops.attention.work import (
    HEADER_SIZE,
    ITEM_SIZE,
    Tiling,
    items_offset,
    max_parts,
    plan_work,
)
from ops.kernels.attention import Work, attend_items, merge_parts
from ops.kernels.tiles import AttentionTile, attention_tiles
from ops.tables import MAX_TREE_WIDTH, Places

MIN_SAVED_BYTES = 16 * 2**20  # of a layer's reads, for shared prefixes to pay for their launch


class TiledAttention:
    def __init__(self, geometry: Geometry, page_table: Tensor) -> None:
        self._geometry, self._page_table = geometry, page_table
        self._narrow, self._wide = attention_tiles(geometry)
        self._tilings = self._tiling(self._narrow), self._tiling(self._wide)
        key_bytes = 2 * geometry.num_kv_heads * geometry.head_dim * geometry.dtype.itemsize
        self._min_saving = MIN_SAVED_BYTES // key_bytes

    def work_size(self, num_tokens: int) -> int:
        return items_offset(num_tokens) + ITEM_SIZE * max_parts(num_tokens)

    def plan(self, spans: Spans, num_tokens: int) -> Plan:
        first_keys = np.zeros_like(spans.length)
        if 0 not in self._geometry.windows:  # the true length is at most a tree short of `length`
            reach = max(self._geometry.windows) + MAX_TREE_WIDTH
            first_keys = np.maximum(spans.length - reach, 0)
        work = plan_work(spans, num_tokens, *self._tilings, first_keys, self._min_saving)
        return Plan(work, is_narrow=not work[1])

    def bind(self, work: Tensor, places: Places, is_narrow: bool) -> Attend:
        geometry, num_tokens = self._geometry, len(places.row)
        shape = max_parts(num_tokens), geometry.num_heads
        bound = Work(
            counts=work,
            first_parts=work[HEADER_SIZE:],
            items=work[items_offset(num_tokens) :],
            partials=work.new_empty((*shape, geometry.head_dim), dtype=geometry.dtype),
            log_sums=work.new_empty(shape, dtype=torch.float32),
        )
        tiles = [self._narrow] if is_narrow else [self._wide, self._narrow]

        def attend(queries: Tensor, cache: Tensor, window: int) -> Tensor:
            outputs = torch.empty_like(queries)
            for index, tile in enumerate(tiles):
                attend_items(
                    queries, cache, outputs, bound, places, self._page_table,
                    geometry, window, tile, is_second=index == 1,
                )  # fmt: skip
            merge_parts(outputs, bound)
            return outputs

        return attend

    def _tiling(self, tile: AttentionTile) -> Tiling:
        num_lanes = max(1, tile.num_programs // self._geometry.num_kv_heads)
        return Tiling(tile.num_queries // self._geometry.group_size, num_lanes, tile.overhead)
