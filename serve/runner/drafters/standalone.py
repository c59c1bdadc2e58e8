"""STANDALONE: drafts from a smaller model with the same tokenizer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer
from torch import Tensor

from model.batch import Batch
from model.build import Model, build_model, start_weights
from model.checkpoint import Checkpoint
from model.config_file import load_model_config
from model.drafts.source import fit_to_model
from model.errors import ModelError
from model.stored import fit_to_checkpoint
from ops.attention.interface import Geometry, Ints, Spans
from ops.attention.work import expand
from ops.tables import Places, find_slots
from serve.download import find_draft_folder
from serve.plan import StepPlan
from serve.runner.drafters.interface import Recipe, Target, TreeShape
from serve.runner.drafters.setting import Setting
from serve.runner.drafters.trees import TreeDrafter, select_rows, size_up
from serve.runner.graphs import Stage, pad
from serve.runner.inputs import StepInputs, find_spans

MAX_LAG = 64  # tokens


class StandaloneDrafter(TreeDrafter):
    """A pass costs a good part of a step, so the draft reads a stream's new tokens late: in its
    first pass for the next tree, or else once they add up to `MAX_LAG`.

    The end of a cached prefix may thus be unread, and a request that takes it reads that again.
    Either model's vocabulary may be padded further than the other's.
    """

    def __init__(
        self, target: Target, shape: TreeShape, geometry: Geometry, model: Model, vocab_size: int
    ) -> None:
        capacity, device = target.capacity, target.accepted.device
        ids = torch.arange(model.config.vocab_size, dtype=torch.int32, device=device)
        super().__init__(
            target, shape, geometry, model.config, model.vocabulary, ids.clamp(max=vocab_size - 1)
        )
        self._model, self._reading = model, Stage(self._read)
        self._lags = np.zeros(capacity.num_rows, np.int32)  # at least each row's unread tokens
        roomier = replace(capacity, max_chunk=capacity.max_chunk + MAX_LAG)
        self._unread = StepInputs(roomier, self._attention, device)
        self._max_unread = roomier.max_step_tokens

    def follow(self, plan: StepPlan, sizes: Sequence[int]) -> None:
        spans = find_spans(plan, self._target.capacity.page_size)
        self._lags[plan.admissions["row"]] = MAX_LAG
        self._lags[spans.row] += spans.width
        lags = self._lags[spans.row]
        if plan.num_streams < len(lags) or lags.max() >= MAX_LAG:
            is_due = lags >= MAX_LAG // 2  # which keeps the streams' turns together
            is_due[plan.num_streams :] = True
            after = spans._replace(length=spans.length + spans.width)
            for launch in self._prepare_catching_up(select_rows(after, is_due), sizes):
                launch()

    def capture(self, sizes: Sequence[int], pool: Any) -> None:
        super().capture(sizes, pool)
        self._reading.capture([(size,) for size in sizes], pool)

    def _prepare_roots(
        self, roots: Spans, num_tokens: int, sizes: Sequence[int]
    ) -> Iterator[Callable[[], None]]:
        if (self._lags[roots.row] + 1).sum() > self._max_unread:
            yield from self._prepare_catching_up(
                select_rows(roots, self._lags[roots.row] > 0), sizes
            )
        yield self._prepare_reading(roots, sizes, has_roots=True)

    def _predict(self, batch: Batch, nodes: Tensor) -> Tensor:
        config, places = self._model.config, batch.places
        known = places._replace(
            token=places.token.clamp(max=config.vocab_size - 1),
            position=places.position.clamp(max=config.max_length - 1),
        )
        return self._model(batch._replace(places=known))

    def _prepare_catching_up(
        self, rows: Spans, sizes: Sequence[int]
    ) -> Iterator[Callable[[], None]]:
        """In as many passes as the buffers call for."""
        while len(rows.row):
            fits = self._count_unread(rows).cumsum() <= self._max_unread
            yield self._prepare_reading(select_rows(rows, fits), sizes, has_roots=False)
            rows = select_rows(rows, ~fits)

    def _count_unread(self, rows: Spans) -> Ints:
        return np.minimum(self._lags[rows.row], rows.length)

    def _prepare_reading(
        self, rows: Spans, sizes: Sequence[int], has_roots: bool
    ) -> Callable[[], None]:
        counts = self._count_unread(rows)
        self._lags[rows.row] = 0
        widths, lengths = counts + has_roots, rows.length - counts
        shared = np.minimum(rows.shared, np.minimum(lengths, np.roll(lengths, 1)))
        spans = Spans(rows.row, widths.cumsum(dtype=np.int32) - widths, widths, lengths, shared)
        num_tokens, (owners, offsets) = pad(int(widths.sum()), sizes), expand(widths)
        # In place of its id, each token has its distance from the row's true length.
        distances = offsets - counts[owners]
        self._unread.write(spans, self._plan_attention(spans, num_tokens), num_tokens, 0, distances)
        return partial(self._reading, num_tokens)

    def _read(self, num_tokens: int) -> None:
        """Leaves the hidden state of each row's last token."""
        tables, page_size = self._target.table.rows, self._target.capacity.page_size
        rows, offsets, distances = self._unread.tokens(num_tokens)
        is_live = rows >= 0
        keys = (tables.lengths[rows] + distances).clamp(min=0) * is_live
        slots = find_slots(tables.pages, rows, keys, page_size)
        tokens = torch.where(distances == 0, tables.tree_tokens[rows, 0], tables.history[slots])
        ends, slots = (keys + 1) * is_live, torch.where(is_live, slots, -1)
        places = Places(rows, tokens, keys, slots, ends, torch.zeros_like(ends), ends)
        hidden = self._predict(self._batch(places, self._unread), offsets)
        lasts = self._unread.nodes(
            min(num_tokens, len(self._hidden), self._target.capacity.num_rows)
        )
        self._hidden[: len(lasts.place)] = hidden[lasts.place]


def make_recipe(setting: Setting) -> Recipe:
    config, target = setting.config, setting.model.config
    if not (folder := find_draft_folder(config, may_download=False)):
        raise ModelError("it needs a smaller model as --speculative-draft-model-path")
    _check_same_tokens(setting.folder, folder)
    own = load_model_config(folder, trust_remote_code=config.trust_remote_code)
    if config.load_format != "dummy":
        own = fit_to_checkpoint(own, Checkpoint(folder, config.load_format))
    own = fit_to_model(own, target)
    weights = start_weights(own, setting.weights.device)
    model = build_model(weights, own, setting.shard)
    recipe, geometry = size_up(setting, own)
    build = partial(
        StandaloneDrafter,
        shape=recipe.shape,
        geometry=geometry,
        model=model,
        vocab_size=target.vocab_size,
    )
    fits_graphs = config.disable_cuda_graph or model.fits_graphs
    return recipe._replace(build=build, weights={folder: weights}, fits_graphs=fits_graphs)


def _check_same_tokens(*folders: Path) -> None:
    paths = [folder / "tokenizer.json" for folder in folders]
    if all(path.exists() for path in paths):
        ours, theirs = (Tokenizer.from_file(str(path)).get_vocab(False) for path in paths)
        if ours != theirs:
            raise ModelError("the draft's tokenizer is not the model's; use one of its own family")
