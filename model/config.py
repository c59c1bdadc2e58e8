"""What the layers need to know of a model."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from model.layers.mlp import MlpLayout
from model.quantization import Quantization
from model.variant import Variant

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    is_generic: bool = False  # whether it runs on Transformers' layers, not on ours
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # in latent attention, of the part that rotates
    norm_eps: float
    windows: tuple[int, ...]  # for each layer, the positions that a token sees; 0 for all
    variant: Variant
    embedding_name: str
    head_name: str  # the same name, where the two are tied
    unstored_prefix: str = ""  # that the checkpoint leaves off its tensors' names
    max_length: int
    dtype: torch.dtype
    quantization: Quantization | None
    has_fp8_cache: bool
    ep_size: int
    is_invariant: bool  # whether a token's bits must not depend on the rest of its step
    source: Any  # Transformers' config, whose RoPE parameters its own functions interpret

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def mlp_layout(self) -> MlpLayout:
        return MlpLayout(self.hidden_size, self.mlp_size, self.variant.has_mlp_bias)


def widen_for_cpu(config: ModelConfig) -> ModelConfig:
    """float32, unless this processor has instructions for the model's type."""
    is_native = config.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return config if is_native else replace(config, dtype=torch.float32)


def read_sizes(source: Any, variant: Variant) -> dict[str, Any]:
    """The fields of a `ModelConfig` that describe the layers, but for `norm_eps`."""
    head_dim = getattr(source, "head_dim", 0) or source.hidden_size // source.num_attention_heads
    return {
        "vocab_size": source.vocab_size,
        "hidden_size": source.hidden_size,
        "mlp_size": source.intermediate_size,
        "num_heads": source.num_attention_heads,
        "num_kv_heads": 1 if variant.latent else source.num_key_value_heads,
        "head_dim": variant.latent.rotary_dim if variant.latent else head_dim,
        "windows": _find_windows(source, variant),
        "variant": variant,
        "embedding_name": EMBEDDING,
        "head_name": EMBEDDING if source.tie_word_embeddings else HEAD,
    }


def _find_windows(source: Any, variant: Variant) -> tuple[int, ...]:
    window = (source.sliding_window or 0) if variant.may_slide else 0
    kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
