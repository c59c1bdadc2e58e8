import pytest
import torch

from ops.lookup import look_up_drafts
from ops.tables import find_slots
from tests.ops.scene import Row, Scene, assert_twins_agree


@pytest.mark.parametrize("vocab_size", [1, 2, 50])
def test_the_twins_agree_on_random_texts(kernel_device, vocab_size):
    rows = [Row(length) for length in (1, 2, 17, 300, 2500, 9)]
    scene = Scene(rows, kernel_device, max_width=6, vocab_size=vocab_size)
    assert_twins_agree(look_up_drafts, scene.ints([4, 0, 1, 2, 3]), scene.tables, 4)


@pytest.mark.parametrize(
    ("text", "drafts"),
    [("abc1234 xbc5678 abc", "1234"), ("ab1234 ab5678 ab", "5678"), ("xyabcab", "cabc")],
    ids=["longest", "latest", "periodic"],
)
def test_the_continuation_of_the_best_match(text, drafts):
    *past, root = text.encode()
    scene = Scene([Row(len(past))], torch.device("cpu"), max_width=5)
    tables = scene.tables
    tables.history[find_slots(tables.pages, 0, torch.arange(len(past)), 4)] = scene.ints(past)
    tables.tree_tokens[0, 0] = root
    guesses = look_up_drafts(scene.ints([0]), tables, 4)
    assert bytes(tables.tree_tokens[0, 1:].tolist()).decode() == drafts
    assert guesses.tolist() == [ord(drafts[0])]
