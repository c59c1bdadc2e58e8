"""Which attention serves on which device. Kernel libraries are imported only for a GPU."""

import torch
from torch import Tensor

from ops import dispatch
from ops.attention.interface import Attention, ChunkAttention, Geometry
from ops.attention.latent import ExpandedChunks
from ops.attention.plain import PlainAttention


def choose_attention(geometry: Geometry, page_table: Tensor) -> Attention:
    if not dispatch.uses_kernels(page_table.device):
        return PlainAttention(geometry, page_table)
    from ops.attention.tiled import TiledAttention

    return TiledAttention(geometry, page_table)


def load_chunk_attention(geometry: Geometry, device: torch.device) -> ChunkAttention | None:
    if geometry.is_invariant:
        return None
    if geometry.latent_dim:  # on a GPU, torch's flash attention takes only 16 bits
        is_possible = device.type != "cuda" or geometry.dtype.itemsize == 2
        return ExpandedChunks(geometry) if is_possible else None
    if device.type != "cuda":
        return None
    from ops.attention.flash import load_flashinfer

    with torch.cuda.device(device):
        return load_flashinfer(geometry, device)
