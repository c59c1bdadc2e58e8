"""Rotary position embedding with the write to the KV cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated
from ops.norm import sum_parts
from ops.quantized import FP8
from ops.tables import Places

FP8_MAX = torch.finfo(FP8).max


class HeadNorms(NamedTuple):
    """RMS norms of each query and key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    eps: float


@accelerated
def rotate_and_store(
    parts: Tensor,
    norms: HeadNorms | None,
    cos_sin: Tensor,
    places: Places,
    cache: Tensor,
    dtype: torch.dtype | None = None,
    is_invariant: bool = False,
) -> Tensor:
    """Write each token's key and value to its slot, and return its queries.

    parts: [num_parts, num_tokens, (num_heads + 2 * num_kv_heads) * head_dim]
    cos_sin: [max_length, 2, head_dim / 2] float32
    cache: [2, num_slots, num_kv_heads, head_dim], keys then values
    returns: [num_tokens, num_heads, head_dim], in `dtype` or the cache's
    """
    num_kv_heads, head_dim = cache.shape[2:]
    heads = sum_parts(parts).unflatten(1, (-1, head_dim))
    turning, values = heads[:, :-num_kv_heads], heads[:, -num_kv_heads:]
    if norms:
        queries = F.rms_norm(turning[:, :-num_kv_heads], (head_dim,), norms.query, norms.eps)
        keys = F.rms_norm(turning[:, -num_kv_heads:], (head_dim,), norms.key, norms.eps)
        turning = torch.cat([queries, keys], dim=1)
    turned = rotate(turning, cos_sin, places)
    store_entries(torch.stack([turned[:, -num_kv_heads:], values]), places, cache)
    return turned[:, :-num_kv_heads].to(dtype or cache.dtype)


def rotate(heads: Tensor, cos_sin: Tensor, places: Places, is_interleaved: bool = False) -> Tensor:
    """[num_tokens, num_heads, head_dim], in float32. The pairs' first halves come out first."""
    cos, sin = cos_sin.index_select(0, places.position).chunk(2, dim=1)
    low, high = (heads[..., ::2], heads[..., 1::2]) if is_interleaved else heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def store_entries(entries: Tensor, places: Places, cache: Tensor) -> None:
    """`entries` has the cache's shape, with tokens for slots. This waits for the device."""
    if cache.dtype == FP8:  # which has no infinity, so that an overflow would be NaN
        entries = entries.clamp(-FP8_MAX, FP8_MAX)
    is_live = places.slot >= 0
    cache[:, places.slot[is_live]] = entries[:, is_live].to(cache.dtype)
