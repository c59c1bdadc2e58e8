"""Llama's decoder, which is also Mistral's and Qwen's."""

from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig
from model.layers.attention import SelfAttention
from model.layers.mlp import GatedMlp
from model.layers.norm import AddNorm
from model.layers.rope import rotation_table
from model.layers.vocabulary import Vocabulary
from model.sharding import Shard
from model.weights import Weights


class Layer:
    def __init__(self, weights: Weights, config: ModelConfig, shard: Shard, index: int) -> None:
        name = f"model.layers.{index}"
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.attention = SelfAttention(weights, f"{name}.self_attn", config, shard, index)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMlp(weights, f"{name}.mlp", config, shard)


class Llama:
    def __init__(self, weights: Weights, config: ModelConfig, shard: Shard) -> None:
        self.config = config
        self.vocabulary = Vocabulary(weights, config, shard)
        self._layers = [Layer(weights, config, shard, index) for index in range(config.num_layers)]
        self._norm = AddNorm(weights, "model.norm", config)
        self._cos_sin = rotation_table(config, weights.device)

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden states, [num_tokens, hidden_size]."""
        residual, update = self.vocabulary.embed(batch.places.token), None
        for index, layer in enumerate(self._layers):
            hidden = layer.attention_norm(residual, update)
            if index in batch.taps:
                batch.taps[index].copy_(residual)
            update = layer.attention(hidden, self._cos_sin, batch)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self._norm(residual, update)
