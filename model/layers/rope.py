import torch
from torch import Tensor

from model.config import ModelConfig
from model.source import scale_rope


def rotation_table(config: ModelConfig, device: torch.device) -> Tensor:
    """Each position's cosines and sines, [max_length, 2, rotary_dim / 2] float32."""
    rope = config.source.rope_parameters
    if rope["rope_type"] == "default":
        rotary_dim = int(config.head_dim * rope.get("partial_rotary_factor", 1))
        exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
        frequencies, gain = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, gain = scale_rope(config.source, config.head_dim)
    angles = torch.arange(config.max_length, device=device)[:, None] * frequencies.to(device)
    return gain * torch.stack([angles.cos(), angles.sin()], dim=1)
