"""Start-up's trial steps: they compile every kernel, check every graph and time every size.

Every rank makes the same ones, so they need no broadcast.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.distributed import ReduceOp

from model.errors import ModelError
from ops.attention.interface import Load, Spans
from ops.attention.work import expand
from serve.plan import ADMISSION, PAGE, ROW, SCORE, Capacity, Kind, Masks, StepCosts, StepPlan
from serve.runner.graphs import clip_sizes, drop_slow_sizes, pad
from serve.runner.inputs import find_spans
from serve.runner.logprobs import ROWS_AT_ONCE
from serve.runner.runner import Runner

NUM_TRIAL_ROWS = 3
# Of the norm. Among more than two ranks, a graph may sum in another order and so round differently.
GRAPH_TOLERANCE, REORDERED_TOLERANCE = 0.01, 0.25
MIN_COST_MS = 1e-9
# For timing attention: streams, a chunk's tokens, and the keys before either.
GPU_PROBE, CPU_PROBE = (16, 256, 8192), (4, 32, 512)
NODE_PROBE = {True: 256, False: 8}  # for timing the head and the sampler, on a GPU or not


def trial_plan(
    capacity: Capacity, vocab_size: int, widths: Sequence[int], length: int = 0
) -> StepPlan:
    """Chunks of random tokens, each after `length` tokens of whatever its pages hold."""
    rows = np.zeros(len(widths), ROW)
    rows["row"], rows["width"], rows["length"] = np.arange(len(rows)), widths, length
    admissions = np.zeros(len(rows), ADMISSION)
    admissions["row"], admissions["length"], admissions["top_logprobs"] = rows["row"], length, -1
    admissions["temperature"], admissions["top_p"], admissions["repetition_penalty"] = 1, 0.9, 1
    ends = np.minimum(length + rows["width"] + 1, capacity.max_length)  # with a next token
    counts = -(-ends // capacity.page_size)
    pages = np.zeros(counts.sum(), PAGE)
    pages["row"], pages["index"] = expand(counts)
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
        most = runner.capacity.max_step_tokens
        self._runner, self._is_gpu = runner, runner.device.type == "cuda"
        self._graph_sizes = clip_sizes(graph_sizes, most)
        # Powers of two reach every kernel variant. On a CPU the cost soon turns linear.
        eager_sizes = [2**power for power in range(10)] if self._is_gpu else [1, 2, 4, 8, 16, 64]
        self.sizes = clip_sizes([*eager_sizes, *graph_sizes], most)
        self._expected: dict[tuple[int, Load], Tensor] = {}

    def compile_kernels(self) -> None:
        for size in self.sizes if self._is_gpu else ():
            for load in self._runner.attention.loads(size):
                outputs = self._run(size, load)
                if size in self._graph_sizes:
                    self._expected[size, load] = outputs

    def run_largest_step(self) -> None:
        """Fail now, not under load, if it does not fit. It has logprobs and a mask too."""
        if self._is_gpu:
            capacity = self._runner.capacity
            num_long = min(-(-capacity.max_chunk // capacity.max_length), capacity.num_rows)
            width = min(capacity.max_chunk // num_long, capacity.max_length)
            plan = self._trial([1] * (capacity.num_rows - num_long) + [width] * num_long)
            plan.admissions["top_logprobs"] = 2
            plan.scores, plan.num_constrained = np.zeros(ROWS_AT_ONCE, SCORE), 1
            bits = np.full((1, -(-self._runner.sampler.logits.shape[1] // 32)), -1, np.int32)
            self._runner.launch_layers(plan).finish(Masks(np.zeros(1, np.int32), bits)).wait()
            sampler = self._runner.sampler
            for power in range(ROWS_AT_ONCE.bit_length()):  # a last slice can have any size
                sampler.score(plan.scores[: 2**power], plan.rows["row"], sampler.hidden)

    def capture_graphs(self) -> None:
        """Capture, then replay each graph on a padded batch against its eager result."""
        if not self._graph_sizes:
            return
        runner, stream = self._runner, torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        runner.graph_sizes = self._graph_sizes
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run(*max(self._expected))  # cuBLAS makes a workspace for each stream
            stream.synchronize()
            torch.cuda.empty_cache()  # a capture cannot take back what the allocator has cached
            runner.forward.capture(self._expected, pool)
            runner.sampler.capture(self._graph_sizes, pool)
            runner.drafter.capture(self._graph_sizes, pool)
        is_ordered = runner.shard.size <= 2 or runner.shard.is_invariant
        tolerance = GRAPH_TOLERANCE if is_ordered else REORDERED_TOLERANCE
        for (size, load), expected in self._expected.items():
            error = (self._run(size, load) - expected).norm() / expected.norm()
            if expected.isfinite().all() and not error <= tolerance:
                raise ModelError(
                    f"the CUDA graph for {size} tokens disagrees with eager execution (relative "
                    f"error {error:.3g}); pass --disable-cuda-graph, and report the GPU and driver"
                )

    def measure_costs(self) -> StepCosts:
        """Also drops the graphs that are slower than the next."""
        runner, capacity = self._runner, self._runner.capacity
        times = [self._time(self._prepare(self._plan(size), size)) for size in self.sizes]
        sampler_ms = self._time(lambda: runner.sampler.sample(1))
        own = torch.tensor(times, device=runner.device) + sampler_ms
        slowest = runner.shard.all_reduce(own, ReduceOp.MAX)  # the ranks must pad alike
        measured: dict[int, float] = dict(zip(self.sizes, slowest.tolist(), strict=True))
        runner.graph_sizes = drop_slow_sizes(runner.graph_sizes, measured)
        # Steps without a graph are not padded, so their cost is smooth.
        most, last = capacity.max_step_tokens, self.sizes[-1]
        smooth = clip_sizes([*self.sizes, *range(16, 256, 16), *range(256, most + 128, 128)], most)
        sizes = sorted({pad(size, runner.graph_sizes) for size in smooth})
        step_ms = np.interp(sizes, self.sizes, [*measured.values()])
        step_ms *= np.maximum(np.divide(sizes, last), 1)

        num_rows, width, length = GPU_PROBE if self._is_gpu else CPU_PROBE
        width = min(width, capacity.max_chunk, (capacity.max_length + 1) // 2)
        read_ms = self._time_attention([1] * min(num_rows, capacity.num_rows), length)
        pair_ms = self._time_attention([width], length)
        costs = StepCosts(sizes, step_ms.tolist(), read_ms, pair_ms)
        return self._add_draft_costs(costs, sampler_ms) if capacity.max_drafts else costs

    def _add_draft_costs(self, costs: StepCosts, sampler_ms: float) -> StepCosts:
        runner, most = self._runner, self._runner.capacity.max_drafts
        num_nodes = min(
            pad(NODE_PROBE[self._is_gpu], runner.graph_sizes), runner.capacity.max_nodes
        )
        plan = self._plan(num_nodes)
        self._prepare(plan, num_nodes)()
        node_ms = (self._time(lambda: runner.sampler.sample(num_nodes)) - sampler_ms) / (
            num_nodes - 1
        )

        sizes = clip_sizes([size for size in self.sizes if self._is_gpu or size <= 16], most)
        times = []
        for size in sizes:
            plan = self._plan(size, Load.NARROW)
            self._prepare(plan, len(plan.rows))
            launches = runner.drafter.prepare_passes(self._streams(plan), [size])
            times.append(sum(map(self._time, launches)))
        draft_ms = np.interp(costs.sizes, sizes, times) * np.maximum(
            np.divide(costs.sizes, sizes[-1]), 1
        )
        return replace(costs, node_ms=max(node_ms, 0), draft_ms=draft_ms.tolist())

    def _prepare(self, plan: StepPlan, size: int, load: Load | None = None) -> Callable[[], None]:
        self._runner.table.update(plan)
        return self._runner.prepare(plan, self._spans(plan), size, load)

    def _spans(self, plan: StepPlan) -> Spans:
        return find_spans(plan, self._runner.capacity.page_size)

    def _streams(self, plan: StepPlan) -> Spans:
        """The plan's rows once it has run, each with room for one draft."""
        spans, tables = self._spans(plan), self._runner.table.rows
        tables.tree_tokens[:, 0] = 0  # rounding may have changed what was sampled
        tables.lengths[: len(spans.row)] = torch.from_numpy(spans.width.copy())
        return spans._replace(length=spans.width, width=np.full_like(spans.width, 2))

    def _plan(self, size: int, load: Load = Load.HEAVY) -> StepPlan:
        """Rows of unequal widths, with pages of their own, that leave some of `size` as padding."""
        capacity = self._runner.capacity
        num_rows = min(NUM_TRIAL_ROWS, capacity.num_rows, max(size - 1, 1))
        room = min(capacity.num_pages // num_rows * capacity.page_size, capacity.max_length)
        room = max(room - 1, 1)  # a drafter's trial takes one token more
        width = 1 if load is Load.NARROW else max((size - 2) // max(num_rows - 1, 1), 1)
        return self._trial([*[min(width, room)] * max(num_rows - 1, 1), 1][:num_rows])

    def _trial(self, widths: list[int], length: int = 0) -> StepPlan:
        return trial_plan(
            self._runner.capacity, self._runner.sampler.logits.shape[1], widths, length
        )

    def _run(self, size: int, load: Load) -> Tensor:
        """Run every stage at this size, and return what they left for the real rows."""
        runner, plan = self._runner, self._plan(size, load)
        buffers = runner.sampler.hidden, runner.sampler.logits, *runner.drafter.outputs
        outputs = [output[: len(plan.rows)] for output in buffers]
        lengths = runner.table.rows.lengths[: len(plan.rows)]
        for output in outputs:
            output.fill_(torch.nan)
        self._prepare(plan, size, load)()
        runner.sampler.sample(min(size, runner.capacity.max_nodes))
        outputs.append(lengths.clone())
        if runner.capacity.max_drafts:
            runner.drafter.follow(plan, [size])
            runner.draft(self._streams(plan), [size])
        return torch.cat([output.flatten().float() for output in outputs])

    def _time_attention(self, widths: list[int], length: int) -> float:
        """Milliseconds for each pair of a new token and an earlier one."""
        runner = self._runner
        length = min(length, runner.capacity.max_length - max(widths))
        size = pad(sum(widths), runner.graph_sizes)
        far, near = (self._time(self._prepare(self._trial(widths, n), size)) for n in (length, 0))
        return max((far - near) / max(length * sum(widths), 1), MIN_COST_MS)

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
