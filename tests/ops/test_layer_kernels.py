import pytest
import torch

from ops.linear import gated_linear, linear, write_logits
from ops.norm import add_norm
from ops.rope import HeadNorms, rotate_and_store
from tests.ops.scene import Row, Scene, assert_twins_agree, run_twins

SHAPES = [
    (1, 64, 1024),
    (5, 200, 528),
    (33, 72, 64),
    (100, 130, 320),
    (300, 64, 48),
    (130, 16, 8192),
]


@pytest.mark.parametrize(("num_tokens", "num_outputs", "num_inputs"), SHAPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_products(randn, half, num_tokens, num_outputs, num_inputs, has_bias):
    hidden = randn(num_tokens, num_inputs, dtype=half)
    weight = randn(num_outputs, num_inputs, dtype=half) / num_inputs**0.5
    bias = randn(num_outputs, dtype=half) if has_bias else None

    (plain, _), (parts, _) = run_twins(linear, hidden, weight, bias)
    torch.testing.assert_close(parts.float().sum(0).to(half), plain[0], atol=0.02, rtol=0.02)
    assert_twins_agree(linear, hidden, weight, bias, False, tolerance=0.02)
    assert_twins_agree(gated_linear, hidden, weight, bias, tolerance=0.03)
    if hidden.is_cuda or num_tokens < 128:  # torch widens a product's result only on a GPU
        assert_twins_agree(
            write_logits, hidden, weight, randn(num_tokens, num_outputs), tolerance=0.02
        )


@pytest.mark.parametrize("num_parts", [0, 1, 3])
def test_add_norm(randn, num_parts):
    parts = randn(num_parts, 5, 200) if num_parts else None
    assert_twins_agree(add_norm, randn(5, 200), parts, randn(200), 1e-2)


@pytest.mark.parametrize(("num_parts", "head_dim", "has_norms"), [(1, 32, False), (2, 24, True)])
def test_rotate_and_store(randn, kernel_device, num_parts, head_dim, has_norms):
    scene = Scene([Row(9, 3), Row(2, 6, is_chunk=True)], kernel_device, max_width=3, padding=2)
    parts = randn(num_parts, scene.num_tokens, (6 + 2 * 2) * head_dim)
    norms = HeadNorms(randn(head_dim), randn(head_dim), 1e-2) if has_norms else None
    cache = scene.cache(2, head_dim, torch.float32)
    cos_sin = randn(16, 2, head_dim // 2)
    assert_twins_agree(rotate_and_store, parts, norms, cos_sin, scene.places, cache)


def test_an_fp8_cache_saturates(randn, kernel_device, half, fp8):
    scene = Scene([Row(2, 6, is_chunk=True)], kernel_device, padding=1)
    parts, cos_sin = 400 * randn(1, 7, 6 * 16), randn(16, 2, 8)
    cache = randn(2, scene.num_slots, 2, 16, dtype=fp8)
    twins = run_twins(rotate_and_store, parts, None, cos_sin, scene.places, cache, half)
    plain, kernel = ((queries, arguments[4].float()) for queries, arguments in twins)
    torch.testing.assert_close(kernel, plain)
    assert (plain[0].dtype, plain[1].abs().max()) == (half, 448)
