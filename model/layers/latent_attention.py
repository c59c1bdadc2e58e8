from torch import Tensor

from model.batch import Batch
from model.config import ModelConfig
from model.layers.linear import InputSplitLinear, OutputSplitLinear, Projection
from model.sharding import Shard, scale
from model.weights import Slice, Weights
from ops.attention.latent import UpProjections, attend_latents
from ops.latent import LatentNorms, split_queries, store_latents
from ops.tables import Places

NORM_EPS = 1e-6  # whatever the config says of the other norms


class LatentAttention:
    """DeepSeek's multi-head latent attention. Every rank has the whole cache, and some heads."""

    def __init__(
        self, weights: Weights, name: str, config: ModelConfig, shard: Shard, layer: int
    ) -> None:
        assert config.variant.latent
        rank, latent_dim, content_dim, rotary_dim, value_dim, *_ = config.variant.latent
        heads, _ = shard.heads(config.num_heads, 1)
        self._sizes, self._num_heads, self._layer = config.variant.latent, len(heads), layer
        self._is_invariant = weights.is_invariant

        def by_heads(kind: str, head_dim: int) -> Projection:
            return Projection(f"{name}.{kind}", config.num_heads * head_dim, scale(heads, head_dim))

        def declare_norm(kind: str, size: int) -> Tensor:
            return weights.declare(Slice(f"{name}.{kind}_a_layernorm.weight", (size,)))

        sizes = {"q_a_proj": rank, "kv_a_proj_with_mqa": latent_dim + rotary_dim}
        whole = [Projection(f"{name}.{kind}", n, range(n)) for kind, n in sizes.items() if n]
        self._down = OutputSplitLinear(weights, whole, config.hidden_size, has_bias=False)
        query_norm = declare_norm("q", rank) if rank else None
        self._norms = LatentNorms(query_norm, declare_norm("kv", latent_dim), NORM_EPS)
        query = by_heads("q_b_proj" if rank else "q_proj", content_dim + rotary_dim)
        self._query = OutputSplitLinear(weights, [query], rank or config.hidden_size, False)

        up_name, height, share = by_heads("kv_b_proj", content_dim + value_dim)
        up = weights.declare(Slice(f"{up_name}.weight", (height, latent_dim), share))
        self._up = UpProjections(*up.unflatten(0, (len(heads), -1)).tensor_split([content_dim], 1))
        output_name, width, share = by_heads("o_proj", value_dim)
        shape = config.hidden_size, width
        self._output = InputSplitLinear(weights, output_name, shape, share, False, shard)

    def __call__(self, hidden: Tensor, cos_sin: Tensor, batch: Batch) -> Tensor:
        sizes, cache = self._sizes, batch.cache[self._layer]
        parts = self._query(self.store(hidden, cos_sin, batch.places, batch.cache))
        absorbed = hidden.new_empty((len(hidden), self._num_heads, cache.shape[3]))
        rotary = absorbed[..., sizes.latent_dim :]
        content = split_queries(parts, cos_sin, sizes.is_interleaved, batch.places, rotary)
        attended = attend_latents(
            batch.attend, content, absorbed, self._up, cache, self._is_invariant
        )
        return self._output(attended.flatten(1))

    def store(self, hidden: Tensor, cos_sin: Tensor, places: Places, cache: Tensor) -> Tensor:
        """Write the tokens' latents, and return what their queries are made from."""
        parts, is_interleaved, own = (
            self._down(hidden),
            self._sizes.is_interleaved,
            cache[self._layer],
        )
        compressed = store_latents(parts, self._norms, cos_sin, is_interleaved, places, own)
        return hidden if compressed is None else compressed
