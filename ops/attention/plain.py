"""Attention in plain torch. Rows of one width and of like length make one padded batch."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ops.attention.interface import Attend, Geometry, Load, Plan, Spans
from ops.tables import Places, find_slots, sees

MAX_GATHERED_KEYS = 2**14  # for a batch, which has a copy of each row's keys


class Group(NamedTuple):
    tokens: Tensor  # [num_rows, width]
    slots: Tensor  # [num_rows, num_keys]
    masks: dict[int, Tensor]  # by window, [num_rows, 1, width, num_keys]


class PlainAttention:
    def __init__(self, geometry: Geometry, page_table: Tensor) -> None:
        self._geometry, self._page_table = geometry, page_table

    def loads(self, num_tokens: int) -> list[Load]:
        return [Load.HEAVY]

    def work_size(self, num_tokens: int) -> int:
        return 1 + 2 * num_tokens

    def plan(self, spans: Spans, num_tokens: int, load: Load | None = None) -> Plan:
        work = np.concatenate([[len(spans.row)], spans.start, spans.width], dtype=np.int32)
        return Plan(work, Load.HEAVY)

    def bind(self, work: Tensor, places: Places, load: Load) -> Attend:
        if self._geometry.is_invariant:
            return partial(self._attend_one_by_one, places)
        geometry, ends, num_rows = self._geometry, places.end.tolist(), int(work[0])
        alike = defaultdict(list)
        for start, width in work[1 : 1 + 2 * num_rows].view(2, num_rows).T.tolist():
            alike[width, max(ends[start + width - 1].bit_length(), 7)].append(start)
        groups = [
            self._gather(batch[:, None] + _arange(width, work), places)
            for (width, bits), starts in alike.items()
            for batch in work.new_tensor(starts).split(max(MAX_GATHERED_KEYS >> bits, 1))
        ]

        def attend(queries: Tensor, cache: Tensor, window: int) -> Tensor:
            outputs = queries.new_zeros(queries.shape)
            for tokens, slots, masks in groups:
                own = _lookup(queries, tokens)
                outputs[tokens] = _attend(own, cache, slots, masks[window], geometry.scale)
            return outputs[..., : geometry.value_dim]

        return attend

    def _attend_one_by_one(
        self, places: Places, queries: Tensor, cache: Tensor, window: int
    ) -> Tensor:
        """Each token gets a call with just the keys that it sees, which no batch can change."""
        geometry, outputs = self._geometry, torch.zeros_like(queries)
        for token in (places.row >= 0).nonzero()[:, 0].tolist():
            keys = _arange(int(places.end[token]), places.end)
            keys = keys[sees(keys, places.num_visible[token], places.tree_mask[token])][-window:]
            slots = find_slots(self._page_table, places.row[token], keys[None], geometry.page_size)
            outputs[token] = _attend(
                _lookup(queries, keys.new_tensor([[token]])), cache, slots, None, geometry.scale
            )
        return outputs[..., : geometry.value_dim]

    def _gather(self, tokens: Tensor, places: Places) -> Group:
        last = tokens[:, -1:]
        keys = _arange(int(places.end[last].max()), tokens)[self._geometry.first_key :]
        # Past its end a row repeats its last key: an unwritten slot may hold NaN; 0 * NaN is NaN.
        read = keys.minimum(places.end[last] - 1)
        slots = find_slots(self._page_table, places.row[last], read, self._geometry.page_size)
        each = tokens[:, None, :, None]
        seen = sees(keys, places.num_visible[each], places.tree_mask[each])
        masks = {
            window: seen & (keys > places.position[each] - window) if window else seen
            for window in self._geometry.windows
        }
        return Group(tokens, slots, masks)


def _attend(
    queries: Tensor, cache: Tensor, slots: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Queries are [num_rows, width, num_heads, head_dim], and slots [num_rows, num_keys]."""
    # Latent keys stand in whole for their values: torch is fast only at equal widths.
    read = [_lookup(half, slots).to(queries.dtype).transpose(1, 2) for half in cache]
    keys, values = read[0], read[-1]
    attend = partial(F.scaled_dot_product_attention, attn_mask=mask, scale=scale)
    if queries.shape[1] == 1:  # a head's group stands in for the tokens, and its keys are read once
        grouped = queries[:, 0].unflatten(1, (keys.shape[1], -1))
        return attend(grouped, keys, values).flatten(1, 2)[:, None]
    return attend(queries.transpose(1, 2), keys, values, enable_gqa=True).transpose(1, 2)


def _lookup(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
