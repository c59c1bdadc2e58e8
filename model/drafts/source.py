"""An EAGLE head's folder, in any of the published layouts."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.config_file import load_model_config
from model.errors import ModelError
from model.source import read_fields


class HeadSource(NamedTuple):
    fields: dict[str, Any]  # of config.json
    config: ModelConfig  # of the head's one layer
    checkpoint: Checkpoint | None  # None for random weights

    def has(self, tensor: str, default: bool = False) -> bool:
        """Configs disagree on the optional tensors, so the file decides where there is one."""
        return tensor in self.checkpoint if self.checkpoint else default


def open_head(folder: Path, model: ModelConfig, load_format: str) -> HeadSource:
    fields = read_fields(folder / "config.json", {})
    checkpoint = None if load_format == "dummy" else Checkpoint(folder, load_format)
    names = "layers.0", "model.layers.0", "midlayer"

    def has(tensor: str) -> bool:
        return any(f"{name}.{tensor}" in checkpoint for name in names) if checkpoint else False

    # Whatever its config calls it, the layer is Llama's, with Qwen2's biases or Qwen3's norms.
    layer = fields.get("transformer_layer_config") or {}
    qkv, out, mlp = (has(f"{name}_proj.bias") for name in ("self_attn.q", "self_attn.o", "mlp.up"))
    family = "Qwen2" if qkv and not out else "Llama"
    family = "Qwen3" if has("self_attn.q_norm.weight") else family
    names_of = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    config = load_model_config(folder, overrides=layer | names_of)
    if config.num_layers != 1:
        raise ModelError(f"a head must have one layer, and {folder} has {config.num_layers}")
    if checkpoint:
        variant = config.variant._replace(has_qkv_bias=qkv, has_output_bias=out, has_mlp_bias=mlp)
        config = replace(config, variant=variant)
    return HeadSource(fields, fit_to_model(config, model), checkpoint)


def fit_to_model(config: ModelConfig, model: ModelConfig) -> ModelConfig:
    """Past its own context a draft may be poor, but it cannot change the output.

    Only our own layers are sure to have positions there.
    """
    length = config.max_length if config.is_generic else model.max_length
    return replace(config, dtype=model.dtype, has_fp8_cache=model.has_fp8_cache, max_length=length)
