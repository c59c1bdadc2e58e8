"""Start-up's trial steps: they compile every kernel, check every graph and time every size.

Every rank makes the same ones, so they need no broadcast.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from model.errors import ModelError
from serve.plan import ADMISSION, PAGE, ROW, Capacity, Kind, StepCosts, StepPlan
from serve.runner.graphs import clip_sizes
from serve.runner.runner import Runner

NUM_TRIAL_ROWS = 3
MAX_NARROW_GRAPH = 256  # tokens. In larger steps an idle launch for wide tiles does not show.
GRAPH_TOLERANCE = 0.01  # of the norm. Only the order of an all-reduce may differ.
MIN_COST_MS = 1e-9


def trial_plan(
    capacity: Capacity, vocab_size: int, widths: Sequence[int], length: int = 0
) -> StepPlan:
    """Chunks of random tokens, each after `length` tokens of whatever its pages hold."""
    rows = np.zeros(len(widths), ROW)
    rows["row"], rows["width"], rows["length"] = np.arange(len(rows)), widths, length
    admissions = np.zeros(len(rows), ADMISSION)
    admissions["row"], admissions["length"], admissions["top_logprobs"] = rows["row"], length, -1
    admissions["temperature"], admissions["top_p"], admissions["repetition_penalty"] = 1, 0.9, 1
    pages_per_row = -(-(length + max(widths)) // capacity.page_size)
    pages = np.zeros(len(rows) * pages_per_row, PAGE)
    pages["row"], pages["index"] = np.divmod(np.arange(len(pages)), pages_per_row)
    pages["page"] = np.arange(len(pages)) % capacity.num_pages
    tokens = np.random.default_rng(0).integers(vocab_size, size=sum(widths), dtype=np.int32)
    return StepPlan(
        Kind.STEP,
        num_sampling=len(rows),
        admissions=admissions,
        pages=pages,
        rows=rows,
        tokens=tokens,
    )


class Trials:
    def __init__(self, runner: Runner, graph_sizes: Sequence[int]) -> None:
        capacity = runner.capacity
        self._runner, self._is_gpu = runner, runner.device.type == "cuda"
        self._graph_sizes = clip_sizes(graph_sizes, capacity.max_step_tokens)
        # Powers of two reach every kernel variant. A CPU has none, and its cost is near linear.
        eager_sizes = [2**power for power in range(10)] if self._is_gpu else [1, 16, 64]
        self._sizes = clip_sizes([*eager_sizes, *graph_sizes], capacity.max_step_tokens)
        self._narrow_sizes = [n for n in self._graph_sizes if n <= MAX_NARROW_GRAPH]
        self._expected: dict[tuple[int, bool], Tensor] = {}

    def compile_kernels(self) -> None:
        for size in self._sizes if self._is_gpu else self._sizes[:1]:
            self._expected[size, False] = self._run(size)
        for size in self._narrow_sizes:
            self._expected[size, True] = self._run(size, is_narrow=True)

    def run_largest_step(self) -> None:
        """Fail now, not under load, if it does not fit. It asks for logprobs too."""
        runner = self._runner
        if self._is_gpu:
            plan = self._plan(runner.capacity.max_step_tokens)
            plan.admissions["top_logprobs"] = 2
            runner.launch(plan)()

    def capture_graphs(self) -> None:
        """Capture, then replay each graph on a padded batch against its eager result."""
        if not self._graph_sizes:
            return
        runner, stream = self._runner, torch.cuda.Stream()
        node_sizes = clip_sizes(self._graph_sizes, runner.capacity.max_nodes)
        pool = torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run(self._graph_sizes[-1])  # cuBLAS makes a workspace for each stream
            stream.synchronize()
            torch.cuda.empty_cache()  # a capture cannot take back what the allocator has cached
            runner.forward.capture(self._graph_sizes, pool)
            runner.narrow_forward.capture(self._narrow_sizes, pool)
            runner.head.capture(node_sizes, pool)
            runner.sampler.capture(node_sizes, pool)
        for (size, is_narrow), expected in self._expected.items():
            if size not in self._graph_sizes:
                continue
            error = (self._run(size, is_narrow) - expected).norm() / expected.norm()
            if expected.isfinite().all() and not error <= GRAPH_TOLERANCE:
                raise ModelError(
                    f"the CUDA graph for {size} tokens disagrees with eager execution (relative "
                    f"error {error:.3g}); pass --disable-cuda-graph, and report the GPU and driver"
                )

    def measure_costs(self) -> StepCosts:
        runner, capacity = self._runner, self._runner.capacity
        head_ms = self._time(lambda: runner.head(1))
        measured = [head_ms + self._time_forward(self._plan(size), size) for size in self._sizes]
        # Steps without a graph are not padded, so their cost is smooth.
        most, last = capacity.max_step_tokens, self._sizes[-1]
        smooth = [*range(16, 256, 16), *range(256, most + 128, 128)]
        sizes = clip_sizes(
            [*self._sizes, *(runner.forward.pad(min(n, most)) for n in smooth)], most
        )
        step_ms = np.interp(sizes, self._sizes, measured) * np.maximum(np.divide(sizes, last), 1)

        num_rows = min(16 if self._is_gpu else 4, capacity.num_rows)
        width = min(128 if self._is_gpu else 32, capacity.max_chunk, capacity.max_length // 2)
        read_ms, pair_ms = self._time_attention([1] * num_rows), self._time_attention([width])
        return StepCosts(sizes, step_ms.tolist(), read_ms, pair_ms)

    def _plan(self, size: int, is_narrow: bool = False) -> StepPlan:
        """Rows of unequal widths, with pages of their own, that leave some of `size` as padding."""
        capacity = self._runner.capacity
        num_rows = min(NUM_TRIAL_ROWS, capacity.num_rows, max(size - 1, 1))
        room = min(capacity.num_pages // num_rows * capacity.page_size, capacity.max_length)
        width = 1 if is_narrow else max((size - 2) // max(num_rows - 1, 1), 1)
        return self._trial([1, *[min(width, room)] * (num_rows - 1)])

    def _trial(self, widths: list[int], length: int = 0) -> StepPlan:
        return trial_plan(self._runner.capacity, self._runner.logits.shape[1], widths, length)

    def _run(self, size: int, is_narrow: bool = False) -> Tensor:
        """Run all stages at this size, and return what they left for the real rows."""
        runner, plan = self._runner, self._plan(size, is_narrow)
        num_nodes = min(size, runner.capacity.max_nodes)
        outputs = [output[: len(plan.rows)] for output in (runner.hidden, runner.logits)]
        lengths = runner.table.rows.lengths[: len(plan.rows)]
        for output in outputs:
            output.fill_(torch.nan)
        runner.prepare(plan, size)()
        runner.head(num_nodes)
        runner.sampler(num_nodes)
        return torch.cat([output.flatten().float() for output in (*outputs, lengths)])

    def _time_attention(self, widths: list[int]) -> float:
        """Milliseconds for each pair of a new token and an earlier one."""
        length = min(8192 if self._is_gpu else 1024, self._runner.capacity.max_length - max(widths))
        size = self._runner.forward.pad(sum(widths))
        far, near = (self._time_forward(self._trial(widths, n), size) for n in (length, 0))
        return max((far - near) / max(length * sum(widths), 1), MIN_COST_MS)

    def _time_forward(self, plan: StepPlan, size: int) -> float:
        return self._time(self._runner.prepare(plan, size))

    def _time(self, launch: Callable[[], None]) -> float:
        """The faster of two runs."""
        times = []
        for _ in range(2):
            self._wait()
            start = time.perf_counter()
            launch()
            self._wait()
            times.append(time.perf_counter() - start)
        return 1000 * min(times)

    def _wait(self) -> None:
        if self._is_gpu:
            torch.cuda.current_stream().synchronize()
