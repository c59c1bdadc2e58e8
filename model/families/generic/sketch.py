"""A stand-in for a model of any size, which runs on a CPU in a moment and needs no checkpoint.

It is the model's own code. Its weights are overlapping views of a little noise, and its matrix
products are cut down to a few columns. Each token still depends on others just as in the real one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from model.families.generic.skeleton import build_skeleton, fill_skeleton

NUM_COLUMNS = 61  # a prime, so that it lines up with no head


def build_sketch(source: Any) -> Any:
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = build_skeleton(source, torch.float32, torch.device("cpu"), **eager)
    generator = torch.Generator().manual_seed(0)

    def make(name: str, tensor: Tensor) -> Tensor:
        noise = torch.randn(sum(tensor.shape) + 1, generator=generator, dtype=torch.float32)
        if tensor.dim() > 1:
            noise *= source.hidden_size**-0.5
        else:
            noise = noise / 10 + name.endswith("weight")
        return noise.to(tensor.dtype).as_strided(tensor.shape, [1] * tensor.dim())

    fill_skeleton(model, make)
    return model


class NarrowProducts(TorchFunctionMode):
    """In this thread, folds a product's inputs onto its first few. Notes the widest result."""

    max_outputs = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            return self._multiply(*args, **kwargs or {})
        if func is torch.addmm and not kwargs:  # GPT-2's layers
            bias, inputs, weight = args
            return self._multiply(inputs, weight.T, bias)
        return func(*args, **kwargs or {})

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.max_outputs, width = (
            max(self.max_outputs, len(weight)),
            min(input.shape[-1], NUM_COLUMNS),
        )
        folded = F.pad(input, (0, -input.shape[-1] % width)).unflatten(-1, (-1, width)).sum(-2)
        return F.linear(folded, weight[:, :width].contiguous(), bias)
