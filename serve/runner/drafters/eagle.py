"""EAGLE, EAGLE-3 and NextN: drafts from one layer that reads the model's own hidden states."""

import torch
from torch import Tensor

from model.batch import Batch
from model.drafts.head import DraftHead
from ops.attention.interface import Geometry
from ops.tables import Places
from serve.runner.drafters.interface import Target, TreeShape
from serve.runner.drafters.trees import TreeDrafter


class EagleDrafter(TreeDrafter):
    """The head's input for a token is its embedding and the *feature* of the token before it.

    The pair's KV is in the later token's slot, and the first slot is never read. So a page's KV
    depends on no token past it, and the prefix cache needs no other key. To go on after a chunk, a
    step or a cache hit, each page keeps the feature of its last token so far.
    """

    def __init__(
        self, target: Target, shape: TreeShape, geometry: Geometry, head: DraftHead
    ) -> None:
        geometry = geometry._replace(first_key=1)
        super().__init__(target, shape, geometry, head.config, head.vocabulary, head.token_ids)
        capacity, self._model = target.capacity, head
        self._tapped = self._hidden.new_zeros(
            (capacity.max_step_tokens, len(head.taps), head.tap_size)
        )
        self.taps = dict(zip(head.taps, self._tapped.unbind(1), strict=True))
        # One more, for the tokens that are not their page's last.
        self._page_features = self._hidden.new_zeros(
            (capacity.num_pages + 1, self._hidden.shape[1])
        )

    def _predict(self, batch: Batch, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """A root has the model's feature before it, and a draft its parent's output."""
        rows = batch.places.row
        of_root = self._page_features[self._find_page_before(batch.places)]
        of_draft = self._hidden[self._sources[rows, nodes] * (nodes > 0)]
        return self._model(batch, torch.where((nodes == 0)[:, None], of_root, of_draft))

    def _remember(self, places: Places, sources: Tensor) -> None:
        capacity, num_tokens = self._target.capacity, len(sources)
        features = self._model.fuse(self._tapped[:num_tokens])[sources]
        pages_before = self._find_page_before(places)
        carried = self._page_features[pages_before]

        lengths = self._target.table.rows.lengths[places.row]
        is_last = (places.end == lengths) | (places.end < lengths) & (
            places.end % capacity.page_size == 0
        )
        pages = torch.where(is_last & (places.row >= 0), places.slot // capacity.page_size, -1)
        self._page_features[pages] = features

        # A full page may have been filled just now, by a request with the same prefix.
        starts_page = places.position % capacity.page_size == 0
        carried = torch.where(starts_page[:, None], self._page_features[pages_before], carried)
        _, offsets, _ = self._target.inputs.tokens(num_tokens)
        before = torch.where((offsets == 0)[:, None], carried, features.roll(1, dims=0))
        self._model.store(places, before, self.cache)

    def _find_page_before(self, places: Places) -> Tensor:
        keys = (places.position - 1).clamp(min=0)
        return self._target.table.rows.pages[places.row, keys // self._target.capacity.page_size]
