"""The supported architectures, by how each differs from Llama."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Variant(NamedTuple):
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_mlp_bias: bool = False
    has_head_norms: bool = False
    may_slide: bool = False  # whether the config's `sliding_window` applies


FAMILIES: dict[str, Callable[[Any], Variant]] = {
    "LlamaForCausalLM": lambda config: Variant(
        config.attention_bias, config.attention_bias, config.mlp_bias
    ),
    "MistralForCausalLM": lambda config: Variant(may_slide=True),
    "Qwen2ForCausalLM": lambda config: Variant(has_qkv_bias=True, may_slide=True),
    "Qwen3ForCausalLM": lambda config: Variant(
        config.attention_bias, config.attention_bias, has_head_norms=True, may_slide=True
    ),
}
