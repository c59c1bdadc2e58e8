"""Llama's decoder, which with a `Variant` is also Mistral's, Qwen's and DeepSeek's."""

from typing import Any

from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig, read_sizes
from model.errors import ModelError
from model.layers.attention import SelfAttention
from model.layers.latent_attention import LatentAttention
from model.layers.mixture import RoutedMlp
from model.layers.mlp import GatedMlp
from model.layers.norm import AddNorm
from model.layers.rope import rotation_table
from model.layers.vocabulary import Vocabulary
from model.sharding import Shard
from model.variant import Variant
from model.weights import Weights

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def describe(source: Any) -> Variant:
    has_bias = source.attention_bias
    may_slide = hasattr(type(source), "sliding_window")  # under another family's model_type
    return Variant(has_bias, has_bias, source.mlp_bias, may_slide=may_slide)


def read_layers(source: Any, variant: Variant) -> dict[str, Any]:
    """Refuses the equations that `Llama` lacks."""
    rope = source.rope_parameters
    if source.hidden_act != "silu":
        raise ModelError(f"hidden_act {source.hidden_act!r} is not supported; only 'silu' is")
    if rope["rope_type"] not in ROPE_TYPES:
        supported = ", ".join(ROPE_TYPES)
        raise ModelError(
            f"rope_type {rope['rope_type']!r} is not supported; these are: {supported}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ModelError("a partial_rotary_factor other than 1 is not supported")
    return read_sizes(source, variant) | {"norm_eps": source.rms_norm_eps}


class Layer:
    """`index` is its place in the cache, and by default also gives its name and its kind."""

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        shard: Shard,
        index: int,
        name: str | None = None,
        has_experts: bool | None = None,
    ) -> None:
        name, mixture = name or f"model.layers.{index}", config.variant.mixture
        if has_experts is None:
            has_experts = mixture is not None and index in mixture.layers
        attention = LatentAttention if config.variant.latent else SelfAttention
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.attention = attention(weights, f"{name}.self_attn", config, shard, index)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", config)
        self.mlp = (
            RoutedMlp(weights, name, config, shard)
            if has_experts
            else GatedMlp(weights, f"{name}.mlp", config.mlp_layout, shard)
        )


class Llama:
    fits_graphs = True

    def __init__(self, weights: Weights, config: ModelConfig, shard: Shard) -> None:
        self.config = config
        self.vocabulary = Vocabulary(weights, config, shard)
        self._layers = [Layer(weights, config, shard, index) for index in range(config.num_layers)]
        for index in range(config.num_layers):
            weights.mark_whole(f"model.layers.{index}")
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
