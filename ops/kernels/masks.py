"""Barring the tokens that a grammar does not allow."""

import triton
import triton.language as tl
from torch import Tensor

from ops.kernels.chip import await_previous, launch

BLOCK_SIZE = 4096


def apply_masks(logits: Tensor, nodes: Tensor, bits: Tensor) -> None:
    vocab_size = logits.shape[1]
    grid = len(nodes), triton.cdiv(vocab_size, BLOCK_SIZE)
    launch(_apply_masks, grid, logits, nodes, bits, vocab_size, bits.shape[1], BLOCK_SIZE)


@triton.jit
def _apply_masks(
    logits, nodes, bits, VOCAB_SIZE: tl.constexpr, NUM_WORDS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_previous(OVERLAPS)
    index, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(bits + index * NUM_WORDS + ids // 32, ids < VOCAB_SIZE, -1)
    own = logits + tl.load(nodes + index).to(tl.int64) * VOCAB_SIZE
    tl.store(own + ids, float("-inf"), (words >> (ids % 32)) & 1 == 0)
