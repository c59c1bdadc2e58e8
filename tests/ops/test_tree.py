import pytest
import torch

from ops.tables import NO_TOKEN, Places
from ops.tree import accept_samples, compact_cache, place_tokens
from tests.ops.scene import Row, Scene, assert_twins_agree


@pytest.mark.parametrize("max_width", [1, 7])
def test_the_twins_agree_on_random_trees(kernel_device, max_width):
    streams = [Row(3 + index, 1 + index % max_width) for index in range(30)]
    rows = [*streams, Row(4, 150, is_chunk=True)]
    scene = Scene(rows, kernel_device, max_width=max_width, padding=3, vocab_size=2)
    blank = Places(*map(torch.ones_like, scene.places))
    scene.tables.history.fill_(9)
    assert_twins_agree(place_tokens, scene.inputs, scene.tables, scene.page_size, blank)

    samples = scene.ints(torch.randint(2, scene.nodes.place.shape))
    samples[::11] = NO_TOKEN
    accepted = scene.ints(torch.zeros(len(samples), 2))
    _, (*_, accepted) = assert_twins_agree(
        accept_samples, samples, scene.nodes, scene.places, scene.tables, accepted
    )
    cache = torch.stack([scene.cache(2, 24, torch.float32) for _ in range(2)])
    assert_twins_agree(compact_cache, cache, scene.nodes, scene.places, accepted)


def test_a_second_branch_is_accepted_and_moved_into_place():
    scene = Scene([Row(10, 5)], torch.device("cpu"), max_width=5)
    tables, places = scene.tables, scene.places
    tables.tree_tokens[0] = scene.ints([40, 41, 42, 43, 44])
    tables.tree_parents[0] = scene.ints([0, 0, 0, 1, 2])
    place_tokens(scene.inputs, tables, scene.page_size, places)
    assert places.position.tolist() == [10, 11, 11, 12, 12]
    assert places.tree_mask.tolist() == [0b1, 0b11, 0b101, 0b1011, 0b10101]

    accepted = scene.ints(torch.zeros(5, 2))
    accept_samples(scene.ints([42, 43, 44, 1, 99]), scene.nodes, places, tables, accepted)
    cache = torch.zeros(1, 2, scene.num_slots, 1, 1)
    cache[0, :, places.slot, 0, 0] = places.token.float()
    compact_cache(cache, scene.nodes, places, accepted)

    assert accepted[:, 1].tolist() == [42, 44, 99, NO_TOKEN, NO_TOKEN]
    assert (tables.lengths[0], tables.tree_tokens[0, 0]) == (13, 99)
    assert tables.history[places.slot[:3]].tolist() == [40, 42, 44]
    assert cache[0, :, places.slot[:3], 0, 0].tolist() == [[40, 42, 44]] * 2
