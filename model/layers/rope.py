import torch
from torch import Tensor

from model.config import ModelConfig


def rotation_table(config: ModelConfig, device: torch.device) -> Tensor:
    """Each position's cosines and sines, [max_length, 2, head_dim / 2] float32."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.source.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        frequencies, gain = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config.source)
    angles = torch.arange(config.max_length, device=device)[:, None] * frequencies.to(device)
    return gain * torch.stack([angles.cos(), angles.sin()], dim=1)
