"""Runs a Transformers model's RMS norms as one or two kernels, where its own code takes eight.

A norm is known by what it computes, since classes of one name differ between families.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

Formula = Callable[[Tensor, Tensor, float], Tensor]
TOLERANCE = 1e-5


def _scale(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(hidden, weight.shape, weight, eps)


def _scale_around_one(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gemma's. In 16 bits, `1 + weight` would lose most of a small weight."""
    normed = F.rms_norm(hidden, weight.shape, None, eps)
    return torch.addcmul(normed, normed, weight)


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if isinstance(eps, float) and (formula := _recognize(module, eps)):
            module.forward = partial(_normalize, module, formula, eps)


def _recognize(module: Any, eps: float) -> Formula | None:
    """Tries it on values from those that `eps` outweighs to those that a clamp would cut."""
    has_one_input = len(inspect.signature(module.forward).parameters) == 1
    if list(module.state_dict()) != ["weight"] or module.weight.dim() != 1 or not has_one_input:
        return None
    noise = torch.randn((9, len(module.weight)), generator=torch.Generator().manual_seed(0))
    weight, hidden = noise[0], noise[1:].view(2, 4, -1) * torch.logspace(-4, 5, 4)[:, None]
    with suppress(Exception):  # the model's code may fail in any way on such an input
        expected = functional_call(module, {"weight": weight}, hidden)
        narrow = functional_call(module, {"weight": weight.bfloat16()}, hidden.bfloat16())
        for formula in (_scale, _scale_around_one) if narrow.dtype == torch.bfloat16 else ():
            if formula(hidden, weight, eps).allclose(expected, TOLERANCE, TOLERANCE):
                return formula
    return None


def _normalize(module: Any, formula: Formula, eps: float, *args: Tensor, **named: Tensor) -> Any:
    """A call unlike those that were tried goes to the model's own code."""
    hidden, *others = *args, *named.values()
    if others or (hidden.dtype, hidden.shape[-1:]) != (module.weight.dtype, module.weight.shape):
        return type(module).forward(module, *args, **named)
    return formula(hidden, module.weight, eps)
