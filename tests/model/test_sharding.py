import pytest

from model.errors import ModelError
from model.sharding import Shard


def shares(num_heads, num_kv_heads, size):
    return [Shard(rank, size).heads(num_heads, num_kv_heads) for rank in range(size)]


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads"), [(9, 3), (28, 4), (32, 8), (7, 1), (12, 12)]
)
def test_any_number_of_ranks_gets_whole_groups_or_part_of_one(num_heads, num_kv_heads):
    group_size = num_heads // num_kv_heads
    for size in range(1, num_heads + 1):
        ranks = shares(num_heads, num_kv_heads, size)
        assert [head for heads, _ in ranks for head in heads] == list(range(num_heads))
        for heads, kv_heads in ranks:
            assert sorted({head // group_size for head in heads}) == list(kv_heads) != []
            assert len(kv_heads) == 1 or len(heads) == len(kv_heads) * group_size


def test_uneven_shares_are_as_even_as_groups_allow():
    assert [len(heads) for heads, _ in shares(9, 3, 2)] == [6, 3]
    assert [len(heads) for heads, _ in shares(28, 4, 8)] == [4, 3] * 4


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(ModelError, match="10 ranks cannot share 9 attention heads"):
        Shard(0, 10).heads(9, 3)


@pytest.mark.parametrize("width", [176, 1536, 18944, 50257])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_widths_split_without_gaps(width, size):
    parts = Shard(0, size).split(width)
    assert [index for part in parts for index in part] == list(range(width))
    assert min(map(len, parts)) >= max(max(map(len, parts)) - 64, 1)
