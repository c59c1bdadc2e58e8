"""DeepSeek's NextN: one more layer of the model's own kind, trained with it."""

import torch
from torch import Tensor

from model.build import Model
from model.config import ModelConfig
from model.drafts.head import DraftHead
from model.families.llama import Layer
from model.layers.linear import WholeLinear
from model.layers.norm import AddNorm
from model.sharding import Shard
from model.weights import Weights


class NextN(DraftHead):
    def __init__(
        self, weights: Weights, config: ModelConfig, name: str, model: Model, shard: Shard
    ) -> None:
        size = config.hidden_size
        self._token_norm = AddNorm(weights, f"{name}.enorm", config)
        self._feature_norm = AddNorm(weights, f"{name}.hnorm", config)
        self._join = WholeLinear(weights, f"{name}.eh_proj", (size, 2 * size), has_bias=False)
        self._layer = Layer(weights, config, shard, 0, name, has_experts=True)
        self._norm = AddNorm(weights, f"{name}.shared_head.norm", config)
        super().__init__(config, self._layer.attention, model.vocabulary, weights.device)

    def _enter(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self._token_norm(self.vocabulary.embed(tokens), None)
        residual = self._join(torch.cat([embedded, self._feature_norm(features, None)], dim=1))
        return residual, self._layer.attention_norm(residual, None)

    def _leave(self, residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self._norm(residual, self._layer.mlp(self._layer.mlp_norm(residual, update)))
        return hidden, hidden
