"""Matrix products. Weights are [num_outputs, num_inputs].

With `is_invariant`, here and in other operations, a token's result has the same bits whatever the
other tokens are, and however many.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ops.dispatch import accelerated
from ops.quantized import Matrix, Quantized, dequantize, round_inputs

INVARIANT_TOKENS = 16  # in each of an invariant product's calls to torch


@accelerated
def linear(
    hidden: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    may_split: bool = True,
    is_invariant: bool = False,
) -> Tensor:
    """[num_tokens, num_inputs] to [num_parts, num_tokens, num_outputs], whose sum is the result.

    A product of few tokens fills a GPU only when its inner dimension is split. The operation that
    follows adds the parts as it reads them, which saves a kernel.
    """
    return multiply(hidden, weight, bias, is_invariant)[None]


@accelerated
def gated_linear(
    hidden: Tensor, weight: Matrix, bias: Tensor | None, is_invariant: bool = False
) -> Tensor:
    """silu(gate) * up, [num_tokens, width], from a weight that has the gate's rows, then up's."""
    return gate(multiply(hidden, weight, bias, is_invariant), is_invariant)


@accelerated
def write_logits(
    hidden: Tensor, weight: Tensor, logits: Tensor, is_invariant: bool = False
) -> None:
    """The product, into contiguous float32 `logits`, [num_tokens, num_outputs]."""
    logits.copy_(multiply(hidden, weight, None, is_invariant))


@accelerated
def multiply_heads(
    inputs: Tensor, weights: Tensor, outputs: Tensor, is_invariant: bool = False
) -> None:
    """Each head of [num_tokens, num_heads, num_inputs] with its own weight, into `outputs`."""
    if is_invariant:
        by_heads = partial(torch.einsum, "hoi,thi->tho", weights)
        outputs.copy_(_in_equal_calls(by_heads, inputs))
    else:
        torch.bmm(inputs.transpose(0, 1), weights.mT, out=outputs.transpose(0, 1))


def gate(both: Tensor, is_invariant: bool) -> Tensor:
    gates, up = both.chunk(2, dim=-1)
    return (gates * sigmoid(gates) if is_invariant else F.silu(gates)) * up


def sigmoid(values: Tensor) -> Tensor:
    """Torch's own, like its silu, takes another exponential for a tensor's last few elements."""
    return (1 / (1 + (-values.float()).exp())).to(values.dtype)


def multiply(hidden: Tensor, weight: Matrix, bias: Tensor | None, is_invariant: bool) -> Tensor:
    """For float32, torch would choose MKL, which is half as fast as oneDNN on AMD's processors."""
    if isinstance(weight, Quantized):
        hidden = round_inputs(hidden) if weight.rounds_inputs else hidden
        weight = dequantize(weight).to(hidden.dtype)
    if is_invariant:
        return _in_equal_calls(lambda own: multiply(own, weight, bias, False), hidden)
    if hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
        return product
    return F.linear(hidden, weight, bias)


def _in_equal_calls(product: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Torch chooses the order of a product's sums by its shape."""
    padding = inputs.new_zeros((-len(inputs) % INVARIANT_TOKENS, *inputs.shape[1:]))
    pieces = torch.cat([inputs, padding]).split(INVARIANT_TOKENS)
    return torch.cat([product(piece) for piece in pieces])[: len(inputs)]
