"""Calls for `compile_kernels`: invariant attention, with trees, and the largest plain tile."""

from ops.attention.interface import Load
from ops.linear import gated_linear
from tests.ops.calls_models import CPU, GROUPED, attend, empty
from tests.ops.scene import Row, Scene


def call_for_compiling():
    scene = Scene([Row(5, 4), Row(0, 60, True)], CPU, page_size=16, max_width=4)
    attend(scene, GROUPED._replace(max_width=4, is_invariant=True), Load.HEAVY)
    gated_linear(empty(512, 512), empty(256, 512), None, True)
