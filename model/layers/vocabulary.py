import torch
import torch.nn.functional as F
from torch import Tensor

from model.config import ModelConfig
from model.sharding import Shard
from model.weights import Slice, Weights
from ops.linear import write_logits


class Vocabulary:
    """The embedding and the output head. Each rank has some of the tokens."""

    def __init__(self, weights: Weights, config: ModelConfig, shard: Shard) -> None:
        self._shard, self._shares = shard, shard.split(config.vocab_size)
        self._is_invariant = weights.is_invariant
        shape, share = (config.vocab_size, config.hidden_size), self._shares[shard.rank]
        self._embedding = self._head = weights.declare(Slice(config.embedding_name, shape, share))
        if config.head_name != config.embedding_name:
            self._head = weights.declare(Slice(config.head_name, shape, share))

    def embed(self, tokens: Tensor) -> Tensor:
        if self._shard.size == 1:
            return F.embedding(tokens, self._embedding)
        offsets = tokens - self._shares[self._shard.rank].start
        nearest = offsets.clamp(0, len(self._embedding) - 1)
        own = torch.where((offsets == nearest)[:, None], F.embedding(nearest, self._embedding), 0)
        return self._shard.all_reduce(own)

    def write_logits(self, hidden: Tensor, logits: Tensor) -> None:
        """Fill rank 0's `logits`, [num_tokens, vocab_size] float32. No other rank's is touched."""
        if self._shard.size == 1:
            write_logits(hidden, self._head, logits, self._is_invariant)
        else:
            own = logits.new_empty((len(hidden), len(self._head)))
            write_logits(hidden, self._head, own, self._is_invariant)
            self._shard.gather_columns(own, self._shares, logits)
