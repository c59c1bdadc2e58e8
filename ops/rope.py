"""Rotary position embedding with the write to the KV cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated
from ops.norm import sum_parts
from ops.tables import Places


class HeadNorms(NamedTuple):
    """RMS norms of each query and key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    eps: float


@accelerated
def rotate_and_store(
    parts: Tensor, norms: HeadNorms | None, cos_sin: Tensor, places: Places, cache: Tensor
) -> Tensor:
    """Write each token's key and value to its slot, and return its queries.

    parts: [num_parts, num_tokens, (num_heads + 2 * num_kv_heads) * head_dim]
    cos_sin: [max_length, 2, head_dim / 2] float32
    cache: [2, num_slots, num_kv_heads, head_dim], keys then values
    returns: [num_tokens, num_heads, head_dim]
    """
    num_kv_heads, head_dim = cache.shape[2:]
    heads = sum_parts(parts).unflatten(1, (-1, head_dim))
    turning, values = heads[:, :-num_kv_heads], heads[:, -num_kv_heads:]
    if norms:
        queries = F.rms_norm(turning[:, :-num_kv_heads], (head_dim,), norms.query, norms.eps)
        keys = F.rms_norm(turning[:, -num_kv_heads:], (head_dim,), norms.key, norms.eps)
        turning = torch.cat([queries, keys], dim=1)
    cos, sin = cos_sin.index_select(0, places.position).chunk(2, dim=1)
    low, high = turning.chunk(2, dim=-1)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(cache.dtype)
    entries = torch.stack([turned[:, -num_kv_heads:], values.to(cache.dtype)])
    num_live = int((places.slot >= 0).sum())  # padding comes last
    cache.index_copy_(1, places.slot[:num_live].long(), entries[:, :num_live])
    return turned[:, :-num_kv_heads]
