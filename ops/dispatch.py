"""Sends an operation to its kernel when its tensors are on a GPU."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def uses_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def accelerated(plain: Callable[Concatenate[Tensor, P], T]) -> Callable[Concatenate[Tensor, P], T]:
    """Pair `ops.MODULE.NAME` with `ops.kernels.MODULE.NAME`, which has the same signature."""

    @cache
    def kernel() -> Callable[Concatenate[Tensor, P], T]:  # imported late: Triton is Linux only
        module = import_module(plain.__module__.replace("ops.", "ops.kernels.", 1))
        return getattr(module, plain.__name__)

    @wraps(plain)
    def operation(first: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return (kernel() if uses_kernels(first.device) else plain)(first, *args, **kwargs)

    return operation
