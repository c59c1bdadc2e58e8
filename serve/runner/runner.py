"""Launches one step: the layers, the output head, the sampler."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from model.batch import Batch
from model.families.llama import Llama
from model.sharding import Shard
from ops.attention.interface import Attend, Attention, ChunkAttention, Geometry
from ops.penalties import adjust_logits
from ops.sampling import sample
from ops.tables import Places
from ops.tree import accept_samples, compact_cache, place_tokens
from serve.plan import Capacity, StepCosts, StepPlan, StepResult
from serve.runner.drafter import Drafter
from serve.runner.graphs import Stage
from serve.runner.inputs import StepInputs, count_nodes, find_spans
from serve.runner.results import LogprobQuery, read_result
from serve.runner.table import RequestTable
from serve.runner.transfer import download, upload

NUM_COUNT_ROWS = 128  # nodes whose penalties are counted at once


class Runner:
    """Owns the KV cache and every buffer that a graph reads or writes. Only rank 0 has logits."""

    costs: StepCosts

    def __init__(
        self,
        model: Llama,
        shard: Shard,
        geometry: Geometry,
        capacity: Capacity,
        table: RequestTable,
        attention: Attention,
        drafter: Drafter | None,
    ) -> None:
        self.capacity, self.table, self.device = capacity, table, table.rows.pages.device
        self.long_chunks: ChunkAttention | None = None
        self._model, self._shard, self._attention, self._drafter = model, shard, attention, drafter
        self._inputs = StepInputs(capacity, attention, self.device)
        self.forward = Stage(self._forward)
        self.narrow_forward = Stage(partial(self._forward, is_narrow=True))  # one launch fewer
        self.head, self.sampler = Stage(self._head), Stage(self._sample)

        config, num_nodes = model.config, capacity.max_nodes
        num_slots, vocab_size = capacity.num_pages * capacity.page_size, config.vocab_size
        floats = partial(torch.empty, dtype=config.dtype, device=self.device)
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        heads = geometry.num_kv_heads, geometry.head_dim
        self.cache = floats((config.num_layers, 2, num_slots, *heads))
        self.hidden = floats((num_nodes, config.hidden_size))
        self.logits = floats((num_nodes * (shard.rank == 0), vocab_size), dtype=torch.float32)
        self.accepted = ints((num_nodes, 2))
        self._places = Places(*(ints(capacity.max_step_tokens) for _ in Places._fields))
        self._counts = ints((min(NUM_COUNT_ROWS, len(self.logits)), vocab_size))
        self._samples = ints(num_nodes)

    def launches_quickly(self, plan: StepPlan) -> bool:
        return self.forward.has_graph(int(plan.rows["width"].sum()))

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        counts = count_nodes(plan)
        num_nodes = self.sampler.pad(int(counts.sum()))
        self.prepare(plan, self.forward.pad(int(plan.rows["width"].sum())))()
        self.head(num_nodes)
        num_top = self.table.top_logprobs[plan.rows["row"]]
        wants_logprobs = self._shard.rank == 0 and num_top.max() >= 0
        query = LogprobQuery(self.logits, num_top.repeat(counts)) if wants_logprobs else None
        self.sampler(num_nodes)
        logprobs = query.compute(self._samples) if query else []
        wait = download([self.accepted[:num_nodes], *logprobs], self.device)
        if self._drafter:
            self._draft(self._drafter, upload(plan.rows["row"].copy(), self.device))

        def result() -> StepResult:
            accepted, *computed = wait()
            by_node = query.read(computed) if query else {}
            return read_result(accepted, counts[: plan.num_sampling], by_node)

        return result

    def prepare(self, plan: StepPlan, num_tokens: int) -> Callable[[], None]:
        """Send a plan to the device, padded to `num_tokens`. Returns the launch of its layers."""
        self.table.update(plan)
        spans = others = find_spans(plan, self.capacity.page_size)
        has_graph, wrap = self.forward.has_graph(num_tokens), None
        if self.long_chunks and not has_graph:
            others, wrap = self.long_chunks.take(spans, self.table.rows.pages)
        work, is_narrow = self._attention.plan(others, num_tokens)
        self._inputs.write(plan, spans, work, num_tokens)
        if not has_graph:
            return partial(self._forward, num_tokens, is_narrow, wrap)
        is_narrow = is_narrow and self.narrow_forward.has_graph(num_tokens)
        return partial(self.narrow_forward if is_narrow else self.forward, num_tokens)

    def _forward(
        self,
        num_tokens: int,
        is_narrow: bool = False,
        wrap: Callable[[Attend], Attend] | None = None,
    ) -> None:
        places = Places(*(column[:num_tokens] for column in self._places))
        inputs = self._inputs.tokens(num_tokens)
        place_tokens(inputs, self.table.rows, self.capacity.page_size, places)
        attend = self._attention.bind(self._inputs.work(num_tokens), places, is_narrow)
        hidden = self._model(Batch(places, wrap(attend) if wrap else attend, self.cache))
        nodes = self._inputs.nodes(min(num_tokens, len(self.hidden)))
        torch.index_select(hidden, 0, nodes.place, out=self.hidden[: len(nodes.place)])

    def _head(self, num_nodes: int) -> None:
        self._model.vocabulary.write_logits(self.hidden[:num_nodes], self.logits[:num_nodes])

    def _sample(self, num_nodes: int) -> None:
        nodes, places, rows = self._inputs.nodes(num_nodes), self._places, self.table.rows
        samples, accepted = self._samples[:num_nodes], self.accepted[:num_nodes]
        if self._shard.rank == 0:
            logits, settings = self.logits[:num_nodes], self.table.settings
            page_size = self.capacity.page_size
            adjust_logits(logits, nodes, places, rows, settings, page_size, self._counts)
            sample(logits, nodes, places, settings, samples)
        accept_samples(self._shard.broadcast(samples), nodes, places, rows, accepted)
        if self.capacity.max_width > 1:
            compact_cache(self.cache, nodes, places, accepted)

    def _draft(self, drafter: Drafter, rows: Tensor) -> None:
        tables = self.table.rows
        if self._shard.rank == 0:
            drafts = drafter.propose(rows, tables)
        else:
            drafts = rows.new_empty((2, len(rows), drafter.max_width - 1))
        tables.tree_tokens[rows, 1:], tables.tree_parents[rows, 1:] = self._shard.broadcast(drafts)
