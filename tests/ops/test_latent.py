import pytest
import torch

from ops.attention import latent
from ops.attention.interface import Geometry
from ops.attention.plain import PlainAttention
from ops.latent import LatentNorms, split_queries, store_latents
from tests.ops.scene import Row, Scene, assert_twins_agree, run_twins


@pytest.fixture
def scene(kernel_device):
    return Scene([Row(9, 3), Row(2, 4, is_chunk=True)], kernel_device, max_width=3, padding=2)


@pytest.mark.parametrize(("num_parts", "rank", "is_interleaved"), [(2, 24, True), (1, 0, False)])
def test_store_latents(randn, scene, num_parts, rank, is_interleaved):
    parts = randn(num_parts, scene.num_tokens, rank + 40 + 12)
    norms = LatentNorms(randn(rank) if rank else None, randn(40), 1e-2)
    cache, cos_sin = scene.cache(1, 52, torch.float32)[:1], randn(16, 2, 6)
    assert_twins_agree(store_latents, parts, norms, cos_sin, is_interleaved, scene.places, cache)


@pytest.mark.parametrize(("num_parts", "is_interleaved"), [(2, True), (1, False)])
def test_split_queries(randn, scene, num_parts, is_interleaved):
    parts = randn(num_parts, scene.num_tokens, 11 * (20 + 12))
    rotary = randn(scene.num_tokens, 11, 52)[..., 40:]
    assert_twins_agree(split_queries, parts, randn(16, 2, 6), is_interleaved, scene.places, rotary)


def test_an_fp8_cache_saturates(randn, scene, fp8):
    parts, norms = randn(1, scene.num_tokens, 48), LatentNorms(None, 400 * randn(32), 1e-6)
    cache, cos_sin = randn(1, scene.num_slots, 1, 48, dtype=fp8), 400 * randn(16, 2, 8)
    twins = run_twins(store_latents, parts, norms, cos_sin, True, scene.places, cache)
    plain, kernel = (arguments[-1].float() for _, arguments in twins)
    torch.testing.assert_close(kernel, plain)
    assert plain.abs().max() == 448


@pytest.mark.parametrize("first_key", [0, 1])
def test_expanding_gives_what_absorbing_does(randn, half, kernel_device, monkeypatch, first_key):
    for name, value in {"MIN_WIDTH": 20, "MIN_PAIRS": 0, "BLOCK_KEYS": 3 * 50}.items():
        monkeypatch.setattr(latent, name, value)
    rows = [Row(30), Row(120, 33, True), Row(7, 5, True), Row(0, 20, True)]
    scene = Scene(rows, kernel_device, padding=1)
    geometry = Geometry(3, 1, 72, half, {0}, 4, 1, first_key, latent_dim=64, scale=0.3)
    content, absorbed = (randn(scene.num_tokens, 3, size, dtype=half) for size in (20, 72))
    up = latent.UpProjections(randn(3, 20, 64, dtype=half) / 8, randn(3, 16, 64, dtype=half) / 8)
    cache, attention = scene.cache(1, 72, half)[:1], PlainAttention(geometry, scene.tables.pages)

    def attend(spans, wrap):
        work, load = attention.plan(spans, scene.num_tokens)
        bound = wrap(attention.bind(scene.ints(work), scene.places, load))
        return latent.attend_latents(bound, content, absorbed, up, cache)

    others, wrap = latent.ExpandedChunks(geometry).take(scene.spans, scene.tables.pages)

    assert others.row.tolist() == [0, 2]
    expected = attend(scene.spans, lambda bound: bound)
    expected[scene.places.end <= first_key] = 0  # on a GPU, torch leaves garbage for no keys
    torch.testing.assert_close(attend(others, wrap), expected, atol=0.05, rtol=0)
