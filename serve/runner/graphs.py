"""CUDA graphs of a step's stages."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

DEFAULT_SIZES = (
    *(1, 2, 4, 8, 16, 24),
    *range(32, 128, 16),
    *range(128, 512, 32),
    *range(512, 1024, 64),
    *range(1024, 2049, 256),
)


class Stage:
    """A function of one size, whose inputs and outputs are all in buffers that never move.

    It is handed nothing else, so a graph cannot freeze a value that belongs to one step.
    """

    def __init__(self, run: Callable[[int], None]) -> None:
        self.run_eagerly = run
        self.sizes: list[int] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def __call__(self, size: int) -> None:
        if graph := self._graphs.get(size):
            graph.replay()
        else:
            self.run_eagerly(size)

    def has_graph(self, count: int) -> bool:
        return bool(self.sizes) and count <= self.sizes[-1]

    def pad(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)] if self.has_graph(count) else count

    def capture(self, sizes: Sequence[int], pool: tuple[int, int]) -> None:
        """Needs a stream other than the default one. Every kernel must have run once."""
        for size in sorted(sizes, reverse=True):  # the smaller ones reuse the largest's memory
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            self.run_eagerly(size)
            graph.capture_end()
        self.sizes = sorted(self._graphs)


def clip_sizes(sizes: Sequence[int], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})


def choose_graph_sizes(
    request_counts: Sequence[int] | None, max_requests: int | None, max_width: int
) -> list[int]:
    """Token counts. The flags count requests, each as wide as its draft."""
    sizes = [count * max_width for count in request_counts] if request_counts else DEFAULT_SIZES
    if not max_requests:
        return sorted(sizes)
    most = max_requests * max_width
    return clip_sizes(sizes if request_counts else [*sizes, most], most)
