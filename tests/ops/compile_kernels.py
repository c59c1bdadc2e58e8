"""Compile every kernel for a chip that is not here: `python -m tests.ops.compile_kernels 89`.

The operations are called as a model calls them, so the tile rules choose what is compiled. Prints
each kernel's name and shared memory as JSON. A file tests/ops/calls_*.py adds calls of its own by
defining `call_for_compiling()`.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ops import dispatch
from ops.attention.interface import Geometry, Load
from ops.attention.tiled import TiledAttention
from ops.kernels import chip
from ops.linear import gated_linear, linear
from ops.norm import add_norm
from ops.penalties import adjust_logits
from ops.rope import HeadNorms, rotate_and_store
from ops.sampling import sample
from ops.tables import Places
from ops.tree import accept_samples, compact_cache, place_tokens
from tests.ops.scene import Row, Scene

CHIPS = {
    80: chip.Chip(108, 163 * 1024, False),
    89: chip.Chip(128, 99 * 1024, False),
    90: chip.Chip(132, 227 * 1024, True),
}


def compile_instead_of_launching(arch):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    chip.current_chip = lambda: CHIPS[arch]
    dispatch.uses_kernels = lambda _: True
    compiled = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **options: compiled.append(kernel.warmup(*args, grid=grid, **options))
    )
    return compiled


def call_every_operation():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    scene = Scene([Row(5, 4), Row(0, 60, True)], torch.device("cpu"), page_size=16, max_width=4)
    tables, places, nodes = scene.tables, scene.places, scene.nodes
    for num_tokens in (1, 32, 64, 128):
        linear(empty(num_tokens, 3584), empty(4608, 3584), empty(4608))
        gated_linear(empty(num_tokens, 3584), empty(2 * 18944, 3584), None)
    gated_linear(empty(1000, 16), empty(64, 16), None)
    add_norm(empty(1, 3584), empty(2, 1, 3584, dtype=torch.float32), empty(3584), 1e-6)

    cache, cos_sin = empty(2, 64, 4, 128), empty(64, 2, 64, dtype=torch.float32)
    norms = HeadNorms(empty(128), empty(128), 1e-6)
    rotate_and_store(empty(1, 64, 36 * 128), norms, cos_sin, places, cache)
    for head_dim, dtype, window, width in ((128, torch.bfloat16, 0, 1), (256, torch.half, 99, 4)):
        geometry = Geometry(28, 4, head_dim, dtype, frozenset({window}), 16, width)
        attention = TiledAttention(geometry, tables.pages)
        cache = empty(2, 64, 4, head_dim, dtype=dtype)
        for num_tokens, load in ((1, Load.NARROW), (64, Load.LIGHT), (8, Load.HEAVY)):
            attend = attention.bind(tables.history, Places(*(p[:num_tokens] for p in places)), load)
            attend(empty(num_tokens, 28, head_dim, dtype=dtype), cache, window)

    logits, settings = empty(5, 152064, dtype=torch.float32), scene.settings()
    samples, accepted = empty(5, dtype=torch.int32), empty(5, 2, dtype=torch.int32)
    place_tokens(scene.inputs, tables, 16, places)
    adjust_logits(logits, nodes, places, tables, settings, 16, logits.int())
    sample(logits, nodes, places, settings, samples)
    accept_samples(samples, nodes, places, tables, accepted)
    compact_cache(cache[None], nodes, places, accepted)


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    call_every_operation()
    for path in sorted(Path(__file__).parent.glob("calls_*.py")):
        import_module(f"tests.ops.{path.stem}").call_for_compiling()
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
