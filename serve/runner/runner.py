"""Launches one step: drafts, the layers, then the output head and the sampler."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.batch import Batch
from model.build import Model
from model.drafts.head import FINAL
from model.sharding import Shard
from ops.attention.choose import choose_attention
from ops.attention.interface import Attend, ChunkAttention, Geometry, Load, Spans
from ops.masks import apply_masks
from ops.penalties import adjust_logits
from ops.sampling import sample
from ops.tree import accept_samples, compact_cache
from serve.plan import Capacity, HalfStep, Ints, Masks, PendingStep, StepCosts, StepPlan, StepResult
from serve.runner.drafters.interface import Recipe, Target
from serve.runner.graphs import Stage, pad
from serve.runner.inputs import StepInputs, count_nodes, find_spans
from serve.runner.results import ROWS_AT_ONCE, LogprobQuery, read_result
from serve.runner.table import RequestTable
from serve.runner.transfer import Download, upload

NUM_COUNT_ROWS = 128  # nodes whose penalties are counted at once


class Begun(NamedTuple):
    """What a step's first half leaves to its second."""

    plan: StepPlan
    spans: Spans
    num_tokens: int  # with padding
    guesses: Tensor | None
    scores: tuple[LogprobQuery, list[Tensor]] | None


class Runner:
    """Owns the KV cache and every buffer that a graph reads or writes. Only rank 0 has logits."""

    costs: StepCosts

    def __init__(
        self,
        model: Model,
        shard: Shard,
        geometry: Geometry,
        capacity: Capacity,
        device: torch.device,
        recipe: Recipe,
        load_weights: Callable[[Path], str | None],
    ) -> None:
        self.capacity, self.device, self.shard, self._model = capacity, device, shard, model
        self.table, self.load_weights = RequestTable(capacity, device), load_weights
        self.attention = choose_attention(geometry, self.table.rows.pages)
        self.long_chunks: ChunkAttention | None = None
        self._inputs = StepInputs(capacity, self.attention, device)
        self.forward, self.sampler = Stage(self._forward), Stage(self._sample)
        self.graph_sizes: list[int] = []

        config, num_nodes = model.config, capacity.max_nodes
        num_slots, vocab_size = capacity.num_pages * capacity.page_size, config.vocab_size
        floats = partial(torch.empty, dtype=config.dtype, device=device)
        ints = partial(torch.zeros, dtype=torch.int32, device=device)
        self.cache = geometry.new_cache(config.num_layers, num_slots, device)
        self.hidden = floats((num_nodes, config.hidden_size))
        self.logits = floats((num_nodes * (shard.rank == 0), vocab_size), dtype=torch.float32)
        self.accepted = ints((num_nodes, 2))
        self._counts = ints((min(NUM_COUNT_ROWS, len(self.logits)), vocab_size))
        self._samples = ints(num_nodes)
        self._has_branches = recipe.shape.num_branches > 1
        self.drafter = recipe.build(
            Target(capacity, shard, self.table, self._inputs, self.accepted)
        )

    def launches_quickly(self, plan: StepPlan) -> bool:
        return self._has_graph(plan, pad(int(plan.rows["width"].sum()), self.graph_sizes))

    def launch(self, plan: StepPlan) -> PendingStep:
        return self.launch_layers(plan).finish(None)

    @torch.inference_mode()
    def launch_layers(self, plan: StepPlan) -> HalfStep:
        self.table.update(plan)
        spans = find_spans(plan, self.capacity.page_size)
        streams = Spans(*(column[: plan.num_streams] for column in spans))
        guesses = self.draft(streams, self.graph_sizes) if plan.num_streams else None
        wait_for_drafts = self._download_drafts(plan, streams)
        num_tokens = pad(int(spans.width.sum()), self.graph_sizes)
        hidden = self.prepare(plan, spans, num_tokens)()
        scores = self._score(plan, spans, hidden) if len(plan.scores) else None
        begun = Begun(plan, spans, num_tokens, guesses, scores)
        return HalfStep(wait_for_drafts, partial(self._finish, begun))

    def draft(self, streams: Spans, graph_sizes: list[int]) -> Tensor | None:
        for launch in self.drafter.prepare_passes(streams, graph_sizes):
            launch()
        return self.drafter.look_ahead(streams)

    def prepare(
        self, plan: StepPlan, spans: Spans, num_tokens: int, load: Load | None = None
    ) -> Callable[[], Any]:
        """Send a step's rows to the device, padded to `num_tokens`. Returns the layers' launch."""
        others, has_graph = spans, self._has_graph(plan, num_tokens)
        forward: Callable[..., Any] = self.forward if has_graph else self._forward
        if self.long_chunks and num_tokens not in self.graph_sizes:
            others, wrap = self.long_chunks.take(spans, self.table.rows.pages)
            forward = partial(self._forward, wrap=wrap)
        work, load = self.attention.plan(others, num_tokens, load)
        self._inputs.write(spans, work, num_tokens, plan.num_streams, plan.tokens)
        return partial(forward, num_tokens, load)

    def _has_graph(self, plan: StepPlan, num_tokens: int) -> bool:
        """A graph keeps only the hidden states of nodes, and scores need the others."""
        return num_tokens in self.graph_sizes and not len(plan.scores)

    def _download_drafts(self, plan: StepPlan, streams: Spans) -> Callable[[], Ints]:
        if not (plan.num_constrained and (streams.width > 1).any() and self.shard.rank == 0):
            return lambda: np.empty((2, plan.num_streams, 0), np.int32)
        tables, rows = self.table.rows, upload(streams.row.copy(), self.device)
        trees = torch.stack([tables.tree_tokens[rows], tables.tree_parents[rows]])
        copies = Download({"trees": [trees]}, self.device)
        return lambda: copies.wait()["trees"][0].numpy()

    def _forward(
        self, num_tokens: int, load: Load, wrap: Callable[[Attend], Attend] | None = None
    ) -> Tensor:
        places = self._inputs.place(self.table.rows, num_tokens)
        attend = self.attention.bind(self._inputs.work(num_tokens), places, load)
        taps = {layer: buffer[:num_tokens] for layer, buffer in self.drafter.taps.items()}
        hidden = self._model(Batch(places, wrap(attend) if wrap else attend, self.cache, taps))
        if FINAL in taps:
            taps[FINAL].copy_(hidden)
        nodes = self._inputs.nodes(min(num_tokens, len(self.hidden)))
        torch.index_select(hidden, 0, nodes.place, out=self.hidden[: len(nodes.place)])
        return hidden

    def _score(
        self, plan: StepPlan, spans: Spans, hidden: Tensor
    ) -> tuple[LogprobQuery, list[Tensor]] | None:
        """The logprobs of prompts' tokens. Their logits exist only a slice at a time."""
        places, tokens = (
            upload(plan.scores[name].copy(), self.device) for name in ("place", "token")
        )

        def project() -> Iterator[Tensor]:
            for part in places.split(min(ROWS_AT_ONCE, len(self.hidden))):
                self._model.vocabulary.write_logits(hidden[part], self.logits[: len(part)])
                yield self.logits[: len(part)]

        if self.shard.rank > 0:
            list(project())
            return None
        query = LogprobQuery(spans.row.repeat(spans.width)[plan.scores["place"]], self.table)
        return query, query.compute(project(), tokens)

    @torch.inference_mode()
    def _finish(self, begun: Begun, masks: Masks | None) -> PendingStep:
        plan, counts = begun.plan, count_nodes(begun.plan)
        num_nodes = min(pad(int(counts.sum()), self.graph_sizes), self.capacity.max_nodes)
        rows = begun.spans.row.repeat(counts)
        asking = np.flatnonzero(self.table.top_logprobs[rows] >= 0)
        query, outputs = None, {"accepted": [self.accepted[:num_nodes]]}
        # The same choice on every rank, since NCCL wants all of them inside a graph or all outside.
        if not (len(asking) or plan.num_constrained):
            self.sampler(num_nodes)
        elif not len(asking) or self.shard.rank > 0:
            self._sample(num_nodes, masks)
        else:
            query, nodes = LogprobQuery(rows[asking], self.table), upload(asking, self.device)
            slices = self._sample(num_nodes, masks, nodes).split(ROWS_AT_ONCE)
            outputs["logprobs"] = query.compute(slices, self._samples[nodes])
        outputs["scores"] = begun.scores[1] if begun.scores else []
        outputs["guesses"] = [] if begun.guesses is None else [begun.guesses]
        copies = Download(outputs, self.device)
        self.drafter.follow(begun.spans, begun.num_tokens)

        def wait() -> StepResult:
            got = copies.wait()
            logprobs = (
                dict(zip(asking.tolist(), query.read(got["logprobs"]), strict=True))
                if query
                else {}
            )
            guesses = got["guesses"][0] if got["guesses"] else None
            result = read_result(got["accepted"][0], counts[: plan.num_sampling], logprobs, guesses)
            result.scores = begun.scores[0].read(got["scores"]) if begun.scores else ()
            return result

        return PendingStep(copies.is_done, wait)

    def _sample(
        self, num_nodes: int, masks: Masks | None = None, asking: Tensor | None = None
    ) -> Tensor:
        """Returns the logits of the nodes `asking`, as they were before masks and penalties."""
        nodes, rows = self._inputs.nodes(num_nodes), self.table.rows
        places = self._inputs.places(self.capacity.max_step_tokens)
        samples, accepted = self._samples[:num_nodes], self.accepted[:num_nodes]
        logits, settings = self.logits[:num_nodes], self.table.settings
        self._model.vocabulary.write_logits(self.hidden[:num_nodes], logits)
        kept = logits[:0] if asking is None else logits[asking]
        if self.shard.rank == 0:
            if masks and len(masks.nodes):
                apply_masks(logits, *(upload(array, self.device) for array in masks))
            page_size = self.capacity.page_size
            adjust_logits(logits, nodes, places, rows, settings, page_size, self._counts)
            sample(logits, nodes, places, settings, samples)
        accept_samples(self.shard.broadcast(samples), nodes, places, rows, accepted)
        if self._has_branches:
            compact_cache(self.cache, nodes, places, accepted)
        return kept
