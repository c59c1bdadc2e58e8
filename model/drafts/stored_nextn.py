"""Where a checkpoint has its NextN layer, and in which format."""

from dataclasses import replace

import torch

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.errors import ModelError
from model.quantization.format import Module, match_names
from model.quantization.fp8 import Fp8AtLoad


def name_nextn_layer(config: ModelConfig) -> str:
    """In a whole checkpoint it is the layer after the last."""
    return f"model.layers.{0 if config.architecture.endswith('NextN') else config.num_layers}"


def check_has_nextn(config: ModelConfig, checkpoint: Checkpoint) -> None:
    if f"{name_nextn_layer(config)}.enorm.weight" not in checkpoint:
        raise ModelError(
            "the checkpoint was saved without its NextN layer; name a copy of that layer with "
            "--speculative-draft-model-path"
        )


def spare_plain_nextn(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Quantizers drop the NextN layer, so some checkpoints have the original one put back."""
    if not (config.quantization and config.variant.latent):
        return config
    layer = name_nextn_layer(config)
    for name in (f"{layer}.self_attn.o_proj", f"{layer}.mlp.experts.0.down_proj"):
        stored = config.quantization.format_of(name)
        module = Module(checkpoint, name, (), torch.device("cpu"))
        if isinstance(stored, Fp8AtLoad) or (stored and stored.is_stored(module)):
            return config
    rules = *match_names([layer], None), *config.quantization.rules
    return replace(config, quantization=config.quantization._replace(rules=rules))
