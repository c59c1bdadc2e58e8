"""The architectures that run on our own layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from model.families import deepseek_v3, llama, mixtral, qwen
from model.variant import Variant


class Family(NamedTuple):
    model_type: str  # the one whose config class in Transformers reads config.json
    describe: Callable[[Any], Variant]  # from that config
    decoder: Callable[..., Any] = llama.Llama  # (weights, config, shard) to a `Model`
    # From that config and the variant to the fields of a `ModelConfig` that describe the layers.
    read_layers: Callable[[Any, Variant], dict[str, Any]] = llama.read_layers


FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama.describe),
    "MistralForCausalLM": Family("mistral", lambda _: Variant(may_slide=True)),
    "MixtralForCausalLM": Family("mixtral", mixtral.describe),
    "Qwen2ForCausalLM": Family("qwen2", qwen.describe_qwen2),
    "Qwen3ForCausalLM": Family("qwen3", qwen.describe_qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen.describe_qwen3_moe),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek_v3.describe),
    "DeepseekV3ForCausalLMNextN": Family("deepseek_v3", deepseek_v3.describe),
}
