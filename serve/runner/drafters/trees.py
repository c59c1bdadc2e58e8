"""What all drafters with a model share: growing each stream's tree by a level in each pass."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig
from model.layers.vocabulary import Vocabulary
from ops.attention.choose import choose_attention
from ops.attention.interface import Geometry, Ints, Load, Spans
from ops.growth import Trees, choose_children, grow_trees
from ops.tables import Places
from serve.runner.drafters.interface import Drafter, Target, TreeShape
from serve.runner.graphs import Stage, clip_sizes, pad
from serve.runner.inputs import StepInputs


class TreeDrafter(Drafter):
    """A pass runs the draft model over the trees so far, and the newest nodes get children.

    The draft's KV is in a cache of its own, in the slots that the model gives the same tokens. So
    it needs no pages or accounts, and a cached prefix is cached for both.
    """

    def __init__(
        self,
        target: Target,
        shape: TreeShape,
        geometry: Geometry,
        config: ModelConfig,
        head: Vocabulary,
        token_ids: Tensor,
    ) -> None:
        """`token_ids` gives the model's id for each of `head`'s logits."""
        capacity, tables, device = target.capacity, target.table.rows, token_ids.device
        self._target, self._shape, self._head, self._token_ids = target, shape, head, token_ids
        num_slots = capacity.num_pages * capacity.page_size
        self.cache = geometry.new_cache(config.num_layers, num_slots, device)
        self._attention = choose_attention(geometry, tables.pages)
        self._inputs = StepInputs(capacity, self._attention, device)
        self._growth, self._following = Stage(self._grow), Stage(self._follow)

        scores = torch.zeros(tables.tree_tokens.shape, device=device)
        self._trees = Trees(tables.tree_tokens, tables.tree_parents, scores)
        self._level = torch.zeros((), dtype=torch.int32, device=device)
        # For each node, its parent's place among the last pass's tokens and so in `_hidden`.
        self._sources = torch.zeros_like(tables.tree_tokens)
        size = capacity.max_drafts, config.hidden_size
        self._hidden = torch.zeros(size, dtype=config.dtype, device=device)
        self.outputs = [self._hidden]

    def prepare_passes(self, streams: Spans, sizes: Sequence[int]) -> Iterator[Callable[[], None]]:
        shape, num_nodes = self._shape, 0
        for level in range(min(shape.depth, int(streams.width.max()) - 1)):
            num_nodes = min(1 + num_nodes * shape.num_branches, shape.width)
            # The children of a tree's last node would come after it, and so be left out.
            widths = np.minimum(streams.width - 1, num_nodes) * (streams.width - 1 > level)
            spans = _narrow(streams, widths)
            num_tokens = min(pad(int(widths.sum()), sizes), len(self._hidden))
            work = self._plan_attention(spans, num_tokens)
            self._inputs.write(spans, work, num_tokens, num_streams=len(spans.row))
            self._level.fill_(level)
            yield partial(self._growth, num_tokens)

    def follow(self, spans: Spans, num_tokens: int) -> None:
        self._following(num_tokens)

    def capture(self, sizes: Sequence[int], pool: Any) -> None:
        self._growth.capture([(size,) for size in clip_sizes(sizes, len(self._hidden))], pool)
        self._following.capture([(size,) for size in sizes], pool)

    def _predict(self, batch: Batch, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Run the draft over trees. Returns its head's input, and what the next pass may read."""
        raise NotImplementedError

    def _remember(self, places: Places, sources: Tensor) -> None:
        """Write the draft's KV for the kept tokens. Each had the place `sources` in the step."""
        raise NotImplementedError

    def _grow(self, num_tokens: int) -> None:
        table, shard, trees = self._target.table, self._target.shard, self._trees
        rows, nodes, _ = self._inputs.tokens(num_tokens)
        places = self._inputs.place(table.rows, num_tokens)
        hidden, self._hidden[:num_tokens] = self._predict(self._batch(places), nodes)
        shape = num_tokens * (shard.rank == 0), len(self._token_ids)
        logits = hidden.new_empty(shape, dtype=torch.float32)
        self._head.write_logits(hidden, logits)
        if shard.rank == 0:
            tokens, logprobs = choose_children(
                logits, self._token_ids, places, table.settings, self._shape.num_branches
            )
            is_newest = places.position - places.num_visible == self._level
            logprobs.masked_fill_(~is_newest[:, None], -torch.inf)
            trees.scores[:, 1:].masked_fill_(self._level == 0, -torch.inf)
            starts = rows.new_zeros(len(trees.scores) + 1)
            starts[rows] = torch.arange(num_tokens, dtype=rows.dtype, device=rows.device) - nodes
            self._sources.copy_(
                starts[:-1, None] + grow_trees(trees, rows, nodes, tokens, logprobs)
            )
        if shard.size > 1:
            shared = trees.tokens, trees.parents, self._sources
            for own, received in zip(shared, shard.broadcast(torch.stack(shared)), strict=True):
                own.copy_(received)

    def _follow(self, num_tokens: int) -> None:
        """Accepted paths have been moved into place, so every row is now a plain run of tokens.

        Those past a row's length are rejected drafts, whose slots the next step writes again.
        """
        inputs, accepted = self._target.inputs, self._target.accepted[:, 0]
        places = inputs.places(num_tokens)
        own = torch.arange(num_tokens, device=accepted.device)
        moved = accepted[own.clamp(max=len(accepted) - 1)]  # a stream's nodes are its tokens
        sources = torch.where((places.tree_mask != 0) & (moved >= 0), moved, own)
        kept = places._replace(
            token=places.token[sources],
            position=(places.end - 1).clamp(min=0),
            num_visible=places.end,
            tree_mask=torch.zeros_like(places.end),
        )
        self._remember(kept, sources)

    def _plan_attention(self, spans: Spans, num_tokens: int) -> Ints:
        return self._attention.plan(spans, num_tokens, self._load(num_tokens)).work

    def _batch(self, places: Places) -> Batch:
        num_tokens = len(places.row)
        attend = self._attention.bind(self._inputs.work(num_tokens), places, self._load(num_tokens))
        return Batch(places, attend, self.cache)

    def _load(self, num_tokens: int) -> Load:
        """One that takes any rows, so that a size has one graph."""
        return min(set(self._attention.loads(num_tokens)) - {Load.NARROW})


def _narrow(spans: Spans, widths: Ints) -> Spans:
    """The same rows with other widths, and without those that get none."""
    kept = np.flatnonzero(widths)
    shared = np.minimum.reduceat(spans.shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
    widths = widths[kept]
    starts = widths.cumsum(dtype=np.int32) - widths
    return Spans(spans.row[kept], starts, widths, spans.length[kept], shared)
