"""What the runner asks of a drafter, and what it lends to one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from model.sharding import Shard
from model.weights import Weights
from ops.attention.interface import Spans
from serve.plan import Capacity, StepPlan
from serve.runner.inputs import StepInputs
from serve.runner.table import RequestTable


class TreeShape(NamedTuple):
    """Upper bounds."""

    depth: int = 0
    num_branches: int = 1  # of a node
    width: int = 1  # the root included


class Target(NamedTuple):
    """The runner's buffers. They never move, so a drafter's graphs may read them."""

    capacity: Capacity
    shard: Shard
    table: RequestTable
    inputs: StepInputs
    accepted: Tensor  # as `accept_samples` leaves it


class Drafter:
    """Every rank has one, and all must end up with the same trees. This one proposes nothing.

    No method, and nothing that one returns, may make the host wait for the device.
    """

    taps: Mapping[int, Tensor] = {}  # the model's states that it reads; see `Batch`
    outputs: Sequence[Tensor] = ()  # what its graphs leave for each token, for start-up to check

    def look_ahead(self, streams: Spans) -> Tensor | None:
        """If it costs nothing: fill every stream's tree, and return the first drafts."""
        return None

    def prepare_passes(self, streams: Spans, sizes: Sequence[int]) -> Iterator[Callable[[], None]]:
        """Launches that fill each stream's tree up to its width. `sizes` are those of graphs."""
        return iter(())

    def follow(self, plan: StepPlan, sizes: Sequence[int]) -> None:
        """Take in the tokens that the step has just kept."""

    def capture(self, sizes: Sequence[int], pool: Any) -> None:
        """Capture its graphs for steps of these sizes."""


class Recipe(NamedTuple):
    """What is known of a drafter before the KV pool is sized."""

    shape: TreeShape
    build: Callable[[Target], Drafter]
    weights: Mapping[Path, Weights] = {}  # declared, but not loaded
    page_bytes: int = 0  # that it keeps for each page of the pool
    token_bytes: int = 0  # that it needs for each token of a step
    fits_graphs: bool = True


NO_DRAFTS = Recipe(TreeShape(), lambda _: Drafter())
