"""What latent attention does between its products: norms, rotation and the write to the cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated
from ops.norm import sum_parts
from ops.rope import rotate, store_entries
from ops.tables import Places


class LatentNorms(NamedTuple):
    query: Tensor | None  # None where queries are not compressed
    key: Tensor
    eps: float


@accelerated
def store_latents(
    parts: Tensor,
    norms: LatentNorms,
    cos_sin: Tensor,
    is_interleaved: bool,
    places: Places,
    cache: Tensor,
) -> Tensor | None:
    """Write each token's normed latent and rotated key to its slot, and return its normed query.

    parts: [num_parts, num_tokens, query_rank + latent_dim + rotary_dim]
    cache: [1, num_slots, 1, latent_dim + rotary_dim]
    returns: [num_tokens, query_rank]
    """
    summed, key_dim = sum_parts(parts).float(), cache.shape[3]
    query, key = summed[:, :-key_dim], summed[:, None, -key_dim:]
    latent, rotary = key.tensor_split([len(norms.key)], dim=-1)
    latent = F.rms_norm(latent, norms.key.shape, norms.key.float(), norms.eps)
    rotary = rotate(rotary, cos_sin, places, is_interleaved)
    store_entries(torch.cat([latent, rotary], dim=-1)[None], places, cache)
    if norms.query is None:
        return None
    return F.rms_norm(query, norms.query.shape, norms.query.float(), norms.eps).to(norms.key.dtype)


@accelerated
def split_queries(
    parts: Tensor, cos_sin: Tensor, is_interleaved: bool, places: Places, rotary: Tensor
) -> Tensor:
    """Fill `rotary` with the end of each head, rotated, and return the rest.

    parts: [num_parts, num_tokens, num_heads * (content_dim + rotary_dim)]
    rotary: [num_tokens, num_heads, rotary_dim], the last columns of a contiguous tensor
    returns: [num_tokens, num_heads, content_dim]
    """
    num_heads, rotary_dim = rotary.shape[1:]
    heads = sum_parts(parts).unflatten(1, (num_heads, -1))
    rotary.copy_(rotate(heads[..., -rotary_dim:], cos_sin, places, is_interleaved))
    return heads[..., :-rotary_dim].to(rotary.dtype)
