"""Launches one step: the layers, then the output head and the sampler."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from model.batch import Batch
from model.build import Model
from model.sharding import Shard
from ops.attention.interface import Attend, Attention, ChunkAttention, Geometry, Load
from ops.penalties import adjust_logits
from ops.sampling import sample
from ops.tables import Places
from ops.tree import accept_samples, compact_cache, place_tokens
from serve.plan import Capacity, PendingStep, StepCosts, StepPlan, StepResult
from serve.runner.drafter import Drafter
from serve.runner.graphs import Stage, pad
from serve.runner.inputs import StepInputs, count_nodes, find_spans
from serve.runner.results import LogprobQuery, read_result
from serve.runner.table import RequestTable
from serve.runner.transfer import Download, upload

NUM_COUNT_ROWS = 128  # nodes whose penalties are counted at once


class Runner:
    """Owns the KV cache and every buffer that a graph reads or writes. Only rank 0 has logits."""

    costs: StepCosts

    def __init__(
        self,
        model: Model,
        shard: Shard,
        geometry: Geometry,
        capacity: Capacity,
        table: RequestTable,
        attention: Attention,
        drafter: Drafter | None,
    ) -> None:
        self.capacity, self.table, self.device = capacity, table, table.rows.pages.device
        self.long_chunks: ChunkAttention | None = None
        self.shard, self.attention, self._model, self._drafter = shard, attention, model, drafter
        self._inputs = StepInputs(capacity, attention, self.device)
        self.forward, self.sampler = Stage(self._forward), Stage(self._sample)
        self.graph_sizes: list[int] = []

        config, num_nodes = model.config, capacity.max_nodes
        num_slots, vocab_size = capacity.num_pages * capacity.page_size, config.vocab_size
        floats = partial(torch.empty, dtype=config.dtype, device=self.device)
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        self.cache = geometry.new_cache(config.num_layers, num_slots, self.device)
        self.hidden = floats((num_nodes, config.hidden_size))
        self.logits = floats((num_nodes * (shard.rank == 0), vocab_size), dtype=torch.float32)
        self.accepted = ints((num_nodes, 2))
        self._places = Places(*(ints(capacity.max_step_tokens) for _ in Places._fields))
        self._counts = ints((min(NUM_COUNT_ROWS, len(self.logits)), vocab_size))
        self._samples = ints(num_nodes)

    def launches_quickly(self, plan: StepPlan) -> bool:
        return pad(int(plan.rows["width"].sum()), self.graph_sizes) in self.graph_sizes

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingStep:
        self.prepare(plan, pad(int(plan.rows["width"].sum()), self.graph_sizes))()
        counts = count_nodes(plan)
        num_nodes = min(pad(int(counts.sum()), self.graph_sizes), self.capacity.max_nodes)
        num_top, query = self.table.top_logprobs[plan.rows["row"]], None
        if num_top.max() < 0:
            self.sampler(num_nodes)
        else:  # on every rank, since NCCL wants all of them inside a graph or all outside
            query = LogprobQuery(num_top.repeat(counts)) if self.shard.rank == 0 else None
            self._sample(num_nodes, query)
        logprobs = query.compute(self._samples) if query else []
        copies = Download([self.accepted[:num_nodes], *logprobs], self.device)
        if self._drafter:
            self._draft(self._drafter, upload(plan.rows["row"].copy(), self.device))

        def wait() -> StepResult:
            accepted, *computed = copies.wait()
            by_node = query.read(computed) if query else {}
            return read_result(accepted, counts[: plan.num_sampling], by_node)

        return PendingStep(copies.is_done, wait)

    def prepare(
        self, plan: StepPlan, num_tokens: int, load: Load | None = None
    ) -> Callable[[], None]:
        """Send a plan to the device, padded to `num_tokens`. Returns the launch of its layers."""
        self.table.update(plan)
        spans = others = find_spans(plan, self.capacity.page_size)
        forward: Callable[[int, Load], None] = self.forward
        if self.long_chunks and num_tokens not in self.graph_sizes:
            others, wrap = self.long_chunks.take(spans, self.table.rows.pages)
            forward = partial(self._forward, wrap=wrap)
        work, load = self.attention.plan(others, num_tokens, load)
        self._inputs.write(plan, spans, work, num_tokens)
        return partial(forward, num_tokens, load)

    def _forward(
        self, num_tokens: int, load: Load, wrap: Callable[[Attend], Attend] | None = None
    ) -> None:
        places = Places(*(column[:num_tokens] for column in self._places))
        inputs = self._inputs.tokens(num_tokens)
        place_tokens(inputs, self.table.rows, self.capacity.page_size, places)
        attend = self.attention.bind(self._inputs.work(num_tokens), places, load)
        hidden = self._model(Batch(places, wrap(attend) if wrap else attend, self.cache))
        nodes = self._inputs.nodes(min(num_tokens, len(self.hidden)))
        torch.index_select(hidden, 0, nodes.place, out=self.hidden[: len(nodes.place)])

    def _sample(self, num_nodes: int, query: LogprobQuery | None = None) -> None:
        nodes, places, rows = self._inputs.nodes(num_nodes), self._places, self.table.rows
        samples, accepted = self._samples[:num_nodes], self.accepted[:num_nodes]
        logits, settings = self.logits[:num_nodes], self.table.settings
        self._model.vocabulary.write_logits(self.hidden[:num_nodes], logits)
        if query:
            query.keep(logits)
        if self.shard.rank == 0:
            page_size = self.capacity.page_size
            adjust_logits(logits, nodes, places, rows, settings, page_size, self._counts)
            sample(logits, nodes, places, settings, samples)
        accept_samples(self.shard.broadcast(samples), nodes, places, rows, accepted)
        if self.capacity.max_width > 1:
            compact_cache(self.cache, nodes, places, accepted)

    def _draft(self, drafter: Drafter, rows: Tensor) -> None:
        tables = self.table.rows
        if self.shard.rank == 0:
            drafts = drafter.propose(rows, tables)
        else:
            drafts = rows.new_empty((2, len(rows), drafter.max_width - 1))
        tables.tree_tokens[rows, 1:], tables.tree_parents[rows, 1:] = self.shard.broadcast(drafts)
