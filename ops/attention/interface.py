"""What the ways of computing attention have in common."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ops.quantized import FP8
from ops.tables import Places

Ints = NDArray[np.int32]

# (queries, cache, window) to outputs: [num_tokens, num_heads, head_dim] to the same with value_dim.
# The cache is one layer's part of `Geometry.new_cache`. A token sees `window` positions; all for 0.
Attend = Callable[[Tensor, Tensor, int], Tensor]


class Geometry(NamedTuple):
    """This rank's share of a model's attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    windows: frozenset[int]  # of all layers
    page_size: int
    max_width: int  # of a stream's row
    first_key: int = 0  # no token sees the keys before it
    latent_dim: int = 0  # in latent attention, a key's first values, which are also its value
    scale: float | None = None  # of the scores, unless it is head_dim ** -0.5
    has_fp8_cache: bool = False
    is_invariant: bool = False  # see `ops.linear`

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def part_dtype(self) -> torch.dtype:
        """Of partial results. An invariant one must be what the kernel would have kept itself."""
        return torch.float32 if self.is_invariant else self.dtype

    @property
    def slot_bytes(self) -> int:
        """Of one token in one layer's cache."""
        return self.new_cache(1, 1, torch.device("meta")).nbytes

    def new_cache(self, num_layers: int, num_slots: int, device: torch.device) -> Tensor:
        """In each layer the keys and then the values, or in latent attention the keys alone."""
        shape = num_layers, 1 if self.latent_dim else 2, num_slots, self.num_kv_heads, self.head_dim
        return torch.empty(shape, dtype=FP8 if self.has_fp8_cache else self.dtype, device=device)


class Spans(NamedTuple):
    """The rows of a step as the host knows them. All are [num_rows]."""

    row: Ints
    start: Ints  # of its tokens among the step's
    width: Ints
    length: Ints  # at least the true length
    shared: Ints  # leading keys that it has in common with the row before


class Load(IntEnum):
    """How much a step has beyond its streams' own keys. Each takes other launches."""

    NARROW = 0
    LIGHT = 1
    HEAVY = 2


class Plan(NamedTuple):
    work: Ints
    load: Load


class Attention(Protocol):
    def loads(self, num_tokens: int) -> list[Load]:
        """Those that a step of this size can be planned for."""

    def work_size(self, num_tokens: int) -> int:
        """The most integers that `plan` returns for a step of this size."""

    def plan(self, spans: Spans, num_tokens: int, load: Load | None = None) -> Plan:
        """Divide a step's work. `num_tokens` includes padding. A trial may name the load."""

    def bind(self, work: Tensor, places: Places, load: Load) -> Attend:
        """The function for the layers. A graph that captures it replays any plan of this load."""


class ChunkAttention(Protocol):
    """A faster way for long chunks, in steps that run without a graph."""

    def take(self, spans: Spans, page_table: Tensor) -> tuple[Spans, Callable[[Attend], Attend]]:
        """Returns the rows that it leaves, and what adds its own to their attention."""
