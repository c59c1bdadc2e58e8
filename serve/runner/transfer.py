"""Copies between host and device that make neither wait.

Pinned buffers come from torch's allocator, which reuses one only after its copy has run.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _stage(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Overwrite the start of `target`."""
    target[: len(array)].copy_(_stage(array, target.device), non_blocking=True)


def download(tensors: list[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Copy the tensors once the work launched so far is done. The returned call waits for that."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    if device.type != "cuda":
        return lambda: copies
    done = torch.cuda.Event(blocking=True)
    done.record()

    def wait() -> list[Tensor]:
        done.synchronize()
        return copies

    return wait


def _stage(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor
