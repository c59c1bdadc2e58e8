import torch

from ops.lookup import look_up_drafts
from ops.masks import apply_masks
from tests.ops.scene import Row, Scene


def call_for_compiling():
    scene = Scene([Row(5)], torch.device("cpu"), page_size=16, max_width=16)
    look_up_drafts(scene.ints([0]), scene.tables, 16)
    apply_masks(torch.empty(2, 152064), scene.ints([1]), scene.ints([[0] * 4752]))
