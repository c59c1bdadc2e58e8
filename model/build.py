"""What the runner needs of a model, whatever its family."""

from typing import Protocol

import torch
from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig
from model.families.llama import Llama
from model.layers.vocabulary import Vocabulary
from model.sharding import Shard
from model.weights import Weights
from ops.attention.interface import Geometry


class Model(Protocol):
    config: ModelConfig
    vocabulary: Vocabulary

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden states, [num_tokens, hidden_size]."""


def start_weights(config: ModelConfig, device: torch.device) -> Weights:
    return Weights(config.dtype, device, config.quantization)


def build_model(weights: Weights, config: ModelConfig, shard: Shard) -> Model:
    return Llama(weights, config, shard)


def find_geometry(config: ModelConfig, shard: Shard, page_size: int, max_width: int) -> Geometry:
    heads, kv_heads = shard.heads(config.num_heads, config.num_kv_heads)
    return Geometry(
        len(heads), len(kv_heads), config.head_dim, config.dtype, frozenset(config.windows),
        page_size, max_width,
    )  # fmt: skip


def count_activations(config: ModelConfig, geometry: Geometry, shard: Shard) -> int:
    """An upper bound on the values that one token has alive at once in a layer."""
    query_size = geometry.num_heads * geometry.head_dim
    return 3 * config.mlp_size // shard.size + 4 * config.hidden_size + 5 * query_size
