"""Latent attention, in which all heads make their keys and values from one cached vector.

A short row *absorbs* the matrices that do so into its queries and its outputs, and attends to the
cache as it is. That takes about three times the arithmetic for each pair of tokens, so a long chunk
*expands* the cache instead, one block of keys at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ops.attention.interface import Attend, Geometry, Spans
from ops.linear import multiply_heads
from ops.tables import find_slots

MIN_WIDTH = 256  # at DeepSeek's sizes, expanding a key costs what it saves for 186 queries
MIN_PAIRS = 2**20  # of a token and a key, for a chunk to pay for launches of its own
BLOCK_KEYS = 2**17  # expanded at once, counted over all heads


class UpProjections(NamedTuple):
    key: Tensor  # [num_heads, content_dim, latent_dim]
    value: Tensor  # [num_heads, value_dim, latent_dim]


class Chunk(NamedTuple):
    tokens: slice
    slots: Tensor  # of the keys before its tokens, and then of their own


@dataclass(frozen=True)
class Expanding:
    """An `Attend` that leaves some chunks to `attend_latents`."""

    attend_others: Attend
    chunks: list[Chunk]
    scale: float | None

    def __call__(self, queries: Tensor, cache: Tensor, window: int) -> Tensor:
        return self.attend_others(queries, cache, window)


class ExpandedChunks:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry

    def take(self, spans: Spans, page_table: Tensor) -> tuple[Spans, Callable[[Attend], Attend]]:
        geometry, chunks = self._geometry, []
        num_pairs = spans.width * (spans.length + spans.width / 2)
        is_long = (spans.width >= MIN_WIDTH) & (num_pairs >= MIN_PAIRS)
        for row, start, width, length, _ in np.array(spans).T[is_long].tolist():
            keys = torch.arange(geometry.first_key, length + width, device=page_table.device)
            slots = find_slots(page_table, row, keys, geometry.page_size)
            chunks.append(Chunk(slice(start + max(width - len(keys), 0), start + width), slots))
        others = Spans(*(column[~is_long] for column in spans))
        return others, partial(Expanding, chunks=chunks, scale=geometry.scale)


def attend_latents(
    attend: Attend,
    content: Tensor,
    absorbed: Tensor,
    up: UpProjections,
    cache: Tensor,
    is_invariant: bool = False,
) -> Tensor:
    """Returns [num_tokens, num_heads, value_dim].

    content: [num_tokens, num_heads, content_dim], the part of the queries that is not rotated
    absorbed: [num_tokens, num_heads, latent_dim + rotary_dim], with its rotary part filled
    """
    value_dim, latent_dim = up.value.shape[1:]
    outputs = content.new_empty((*content.shape[:2], value_dim))
    multiply_heads(content, up.key.mT, absorbed[..., :latent_dim], is_invariant)
    multiply_heads(attend(absorbed, cache, 0), up.value, outputs, is_invariant)
    if isinstance(attend, Expanding):
        for tokens, slots in attend.chunks:
            queries = torch.cat([content[tokens], absorbed[tokens, :, latent_dim:]], dim=-1)
            outputs[tokens] = _attend_expanded(queries, cache[0, :, 0], slots, up, attend.scale)
    return outputs


def _attend_expanded(
    queries: Tensor, entries: Tensor, slots: Tensor, up: UpProjections, scale: float | None
) -> Tensor:
    """The chunk's own keys under the causal mask, then each block before them merged in."""
    (width, num_heads, _), value_dim = queries.shape, up.value.shape[1]
    block = max(BLOCK_KEYS // num_heads, 1)

    def attend(own: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
        keys, values = _expand(entries.index_select(0, own).to(queries.dtype), up)
        mixed, log_sums = _flash(queries.transpose(0, 1), keys, values, is_causal, scale)
        return mixed[..., :value_dim], log_sums[..., None]

    mixed, log_sums = attend(slots[-width:], is_causal=True)
    mixed, earlier = mixed.float(), slots[:-width]
    for first in range(0, len(earlier), block):
        more, more_log_sums = attend(earlier[first : first + block], is_causal=False)
        mixed.lerp_(more.float(), (more_log_sums - log_sums).sigmoid())
        log_sums = log_sums.logaddexp(more_log_sums)
    return mixed.transpose(0, 1)


def _expand(entries: Tensor, up: UpProjections) -> tuple[Tensor, Tensor]:
    """[num_keys, latent_dim + rotary_dim] to keys and values, [num_heads, num_keys, *]."""
    num_heads, _, latent_dim = up.key.shape
    latents, rotary = entries.expand(num_heads, -1, -1).tensor_split([latent_dim], dim=-1)
    return torch.cat([latents.bmm(up.key.mT), rotary], dim=-1), latents.bmm(up.value.mT)


def _flash(
    queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Torch's flash attention, by the names under which it also returns the log-sum-exp.

    It wants one width for queries, keys and values, in whole 16-byte words.
    """
    aten, width = torch.ops.aten, -(-max(keys.shape[2], values.shape[2]) // 8) * 8
    padded = [
        (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])))[None]
        for x in (queries, keys, values)
    ]
    flash = aten._scaled_dot_product_flash_attention
    if queries.is_cpu:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
    mixed, log_sums, *_ = flash(*padded, is_causal=is_causal, scale=scale)
    return mixed[0], log_sums[0]
