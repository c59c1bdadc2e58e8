import pytest

from serve.runner.graphs import DEFAULT_SIZES, choose_graph_sizes, drop_slow_sizes, pad


@pytest.mark.parametrize(
    ("request_counts", "max_requests", "max_width", "sizes"),
    [
        (None, None, 1, list(DEFAULT_SIZES)),
        ((128, 1, 40), None, 4, [4, 160, 512]),
        ((1, 40, 128), 50, 1, [1, 40, 50]),
        (None, 5, 2, [1, 2, 4, 8, 10]),
    ],
)
def test_the_flags_count_requests(request_counts, max_requests, max_width, sizes):
    assert choose_graph_sizes(request_counts, max_requests, max_width) == sizes


def test_a_step_pads_up_to_a_graph_if_there_is_one():
    assert [pad(count, [2, 8]) for count in (1, 2, 3, 9)] == [2, 2, 8, 9]


def test_a_slow_size_gives_way_only_to_one_that_is_near():
    times = {1: 9.0, 2: 9.0, 96: 9.0, 128: 9.0, 160: 6.2, 192: 7.0, 224: 6.0, 256: 6.1}
    assert drop_slow_sizes([*times], times) == [1, 2, 96, 160, 224, 256]
    assert drop_slow_sizes([], times) == []
