"""Calls for `compile_kernels`: latent attention, routers and the FP8 cache, at real sizes."""

import torch
import triton

from ops.attention.interface import Geometry, Load
from ops.attention.tiled import TiledAttention
from ops.latent import LatentNorms, split_queries, store_latents
from ops.rope import rotate_and_store
from ops.routing import Routing, choose_experts
from tests.ops.scene import Row, Scene

CPU, HALF = torch.device("cpu"), torch.bfloat16
LATENT = Geometry(16, 1, 576, HALF, frozenset({0}), 16, 4, latent_dim=512, scale=0.1)
GROUPED = Geometry(28, 4, 128, HALF, frozenset({0}), 16, 1)


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype)


def attend(scene, geometry, load):
    attention = TiledAttention(geometry, scene.tables.pages)
    queries = empty(scene.num_tokens, geometry.num_heads, geometry.head_dim, dtype=geometry.dtype)
    cache = geometry.new_cache(1, 64, CPU)[0]
    attention.bind(scene.tables.history, scene.places, load)(queries, cache, 0)
    return cache


def call_for_compiling():
    scene = Scene([Row(5, 4), Row(0, 60, True)], CPU, page_size=16, max_width=4)
    places, parts = scene.places, empty(2, 64, 1536 + 576, dtype=torch.float32)
    cos_sin, norms = (
        empty(64, 2, 32, dtype=torch.float32),
        LatentNorms(empty(1536), empty(512), 1e-6),
    )
    store_latents(parts, norms, cos_sin, True, places, attend(scene, LATENT, Load.HEAVY))
    split_queries(empty(1, 64, 16 * 192), cos_sin, True, places, empty(64, 16, 576)[..., 512:])
    bias, routing = empty(256, dtype=torch.float32), Routing(8, True, True, 2.5, 8, 4)
    choose_experts(empty(1, 7168), empty(256, 7168), bias, routing)

    if triton.runtime.driver.active.get_current_target().arch >= 89:
        cache = attend(scene, LATENT._replace(has_fp8_cache=True), Load.NARROW)
        store_latents(parts, norms, cos_sin, True, places, cache)
        cache = attend(scene, GROUPED._replace(has_fp8_cache=True), Load.NARROW)
        cos_sin = empty(64, 2, 64, dtype=torch.float32)
        rotate_and_store(empty(1, 64, 36 * 128), None, cos_sin, places, cache, HALF)
