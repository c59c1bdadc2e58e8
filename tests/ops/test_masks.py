import numpy as np
import torch

from ops.masks import apply_masks
from tests.ops.scene import assert_twins_agree


def test_only_the_tokens_whose_bits_are_set_stay(randn, kernel_device):
    logits, allowed = randn(4, 5003), torch.rand(2, 5024) < 0.5
    bits = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    nodes = torch.tensor([3, 1], dtype=torch.int32, device=kernel_device)

    _, (masked, *_) = assert_twins_agree(apply_masks, logits, nodes, bits.to(kernel_device))

    logits[nodes] = logits[nodes].where(allowed[:, :5003].to(kernel_device), -torch.inf)
    assert masked.equal(logits)
