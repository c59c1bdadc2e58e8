"""Matrix products. Weights are [num_outputs, num_inputs]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated
from ops.quantized import Matrix, Quantized, dequantize


@accelerated
def linear(hidden: Tensor, weight: Matrix, bias: Tensor | None, may_split: bool = True) -> Tensor:
    """[num_tokens, num_inputs] to [num_parts, num_tokens, num_outputs], whose sum is the result.

    A product of few tokens fills a GPU only when its inner dimension is split. The operation that
    follows adds the parts as it reads them, which saves a kernel.
    """
    return multiply(hidden, weight, bias)[None]


@accelerated
def gated_linear(hidden: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """silu(gate) * up, [num_tokens, width], from a weight that has the gate's rows, then up's."""
    return gate(multiply(hidden, weight, bias))


@accelerated
def write_logits(hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    """The product, into contiguous float32 `logits`, [num_tokens, num_outputs]."""
    logits.copy_(multiply(hidden, weight, None))


def gate(both: Tensor) -> Tensor:
    gates, up = both.chunk(2, dim=-1)
    return F.silu(gates) * up


def multiply(hidden: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    """For float32, torch would choose MKL, which is half as fast as oneDNN on AMD's processors."""
    if isinstance(weight, Quantized):
        weight = dequantize(weight).to(hidden.dtype)
    if hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
        return product
    return F.linear(hidden, weight, bias)
