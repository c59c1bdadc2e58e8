from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig
from model.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from model.sharding import Shard, scale
from model.weights import Slice, Weights
from ops.rope import HeadNorms, rotate_and_store
from ops.tables import Places


class SelfAttention:
    """Grouped-query attention with rotary positions."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: ModelConfig,
        shard: Shard,
        layer: int,
        num_inputs: int | None = None,
    ) -> None:
        head_dim, variant = config.head_dim, config.variant
        heads, kv_heads = shard.heads(config.num_heads, config.num_kv_heads)
        width, kv_width = config.num_heads * head_dim, config.num_kv_heads * head_dim
        share, kv_share = scale(heads, head_dim), scale(kv_heads, head_dim)
        projections = [
            Projection(f"{name}.q_proj", width, share),
            Projection(f"{name}.k_proj", kv_width, kv_share),
            Projection(f"{name}.v_proj", kv_width, kv_share),
        ]
        self._qkv = OutputSplitLinear(
            weights, projections, num_inputs or config.hidden_size, variant.has_qkv_bias
        )
        shape = config.hidden_size, width
        self._output = InputSplitLinear(
            weights, f"{name}.o_proj", shape, share, variant.has_output_bias, shard
        )
        self._norms = None
        if variant.has_head_norms:
            query, key = (Slice(f"{name}.{kind}_norm.weight", (head_dim,)) for kind in "qk")
            self._norms = HeadNorms(weights.declare(query), weights.declare(key), config.norm_eps)
        self._layer, self._window = layer, config.windows[layer]
        self._is_invariant = weights.is_invariant

    def __call__(self, hidden: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        queries = self.store(hidden, cos_sin, batch.places, batch.cache)
        attended = batch.attend(queries, batch.cache[self._layer], self._window)
        return self._output(attended.flatten(1))

    def store(self, hidden: Tensor, cos_sin: Tensor, places: Places, cache: Tensor) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        parts, own = self._qkv(hidden), cache[self._layer]
        return rotate_and_store(
            parts, self._norms, cos_sin, places, own, hidden.dtype, self._is_invariant
        )
