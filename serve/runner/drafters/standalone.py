"""STANDALONE: drafts from a smaller model with the same tokenizer."""

import torch
from torch import Tensor

from model.batch import Batch
from model.build import Model
from ops.attention.interface import Geometry, Spans
from ops.tables import Places
from serve.runner.drafters.interface import Target, TreeShape
from serve.runner.drafters.trees import TreeDrafter


class StandaloneDrafter(TreeDrafter):
    """Either vocabulary may be padded further than the other."""

    def __init__(
        self, target: Target, shape: TreeShape, geometry: Geometry, model: Model, vocab_size: int
    ) -> None:
        device = target.accepted.device
        ids = torch.arange(model.config.vocab_size, dtype=torch.int32, device=device)
        ids = ids.clamp(max=vocab_size - 1)
        super().__init__(target, shape, geometry, model.config, model.vocabulary, ids)
        self._model = model

    def follow(self, spans: Spans, num_tokens: int) -> None:
        self._inputs.write_work(self._plan_attention(spans, num_tokens), num_tokens)
        super().follow(spans, num_tokens)

    def _predict(self, batch: Batch, nodes: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._run(batch)
        return hidden, hidden

    def _remember(self, places: Places, sources: Tensor) -> None:
        self._run(self._batch(places))

    def _run(self, batch: Batch) -> Tensor:
        tokens = batch.places.token.clamp(max=self._model.config.vocab_size - 1)
        return self._model(batch._replace(places=batch.places._replace(token=tokens)))
