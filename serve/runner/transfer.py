"""Copies between host and device that make neither wait.

Pinned buffers come from torch's allocator, which reuses one only after its copy has run.
"""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return _stage(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Overwrite the start of `target`."""
    target[: len(array)].copy_(_stage(array, target.device), non_blocking=True)


class Download:
    """Copies of tensors, made once the work launched so far is done."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def is_done(self) -> bool:
        return not self._event or self._event.query()

    def wait(self) -> list[Tensor]:
        if self._event:
            self._event.synchronize()
        return self._copies


def _stage(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = array  # for a large one, torch would wake a thread on every core
    return pinned
