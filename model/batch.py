"""What the layers know of a step."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ops.attention.interface import Attend
from ops.tables import Places

FINAL = -1  # among the layers to tap, the hidden states after the model's last norm


class Batch(NamedTuple):
    places: Places
    attend: Attend
    cache: Tensor  # from `Geometry.new_cache`
    # By layer, [num_tokens, hidden_size] buffers to fill with the residual stream that enters it.
    taps: Mapping[int, Tensor] = {}
