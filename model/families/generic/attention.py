"""Our attention behind Transformers' attention interface."""

import math
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch
from model.sharding import Shard
from ops.rope import rotate_and_store

IMPLEMENTATION = "lockstep"
# A step cannot travel as an argument: not every model hands unknown ones down to its attention.
current_step: ContextVar["Step"] = ContextVar("current_step")


class Heads(NamedTuple):
    """What a model's layers ask of attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # narrower heads are padded to this
    windows: tuple[int, ...]


class Step:
    """One pass through the layers. They take their places in the cache in the order they attend."""

    def __init__(self, batch: Batch, heads: Heads, shard: Shard) -> None:
        self.batch, self._heads, self._shard = batch, heads, shard
        self._layers = enumerate(heads.windows)
        own, own_kv = shard.heads(heads.num_heads, heads.num_kv_heads)
        self._own, self._own_kv = slice(own.start, own.stop), slice(own_kv.start, own_kv.stop)
        # The model has dealt with positions, so the kernel that stores keys turns them by no angle.
        self._no_angle = torch.zeros((1, 2, heads.head_dim // 2), device=batch.cache.device)
        self._no_angle[:, 0].fill_(1)
        self._places = batch.places._replace(position=torch.zeros_like(batch.places.position))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Of all heads, [num_tokens, num_heads, *]. This rank attends with its share of them."""
        (layer, window), head_dim = next(self._layers), self._heads.head_dim
        cache, value_dim = self.batch.cache[layer], value.shape[2]
        if not math.isclose(factor := scale * head_dim**0.5, 1):
            query = query * factor
        own = query[:, self._own], key[:, self._own_kv], value[:, self._own_kv]
        padded = [_pad(heads.to(value.dtype), head_dim) for heads in own]
        parts = torch.cat(padded, dim=1).flatten(1)[None].contiguous()
        queries = rotate_and_store(parts, None, self._no_angle, self._places, cache, value.dtype)
        attended = self.batch.attend(queries, cache, window)[..., :value_dim]
        if self._shard.size == 1:
            return attended.contiguous()
        others = self._own.start, query.shape[1] - self._own.stop
        return self._shard.all_reduce(F.pad(attended, (0, 0, *others)).contiguous())


def _pad(heads: Tensor, head_dim: int) -> Tensor:
    """Torch would copy them even to add nothing."""
    return heads if heads.shape[2] == head_dim else F.pad(heads, (0, head_dim - heads.shape[2]))


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """As Transformers calls it: [1, num_heads, num_tokens, *] to [1, num_tokens, num_heads, *]."""
    scale = options.get("scaling") or query.shape[3] ** -0.5
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return current_step.get().attend(query, key, value, scale)[None], None
