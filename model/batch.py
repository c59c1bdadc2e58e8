"""What the layers know of a step."""

from typing import NamedTuple

from torch import Tensor

from ops.attention.interface import Attend
from ops.tables import Places


class Batch(NamedTuple):
    places: Places
    attend: Attend
    cache: Tensor  # [num_layers, 2, num_slots, num_kv_heads, head_dim]
