"""The kernels give a token the same bits in any step: on the GPU, or on a model of its sums."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ops.attention import splits
from ops.attention.interface import Geometry
from ops.attention.plain import PlainAttention
from ops.attention.splits import SPLIT_KEYS
from ops.attention.work import HEADER_SIZE, Tiling, max_parts, plan_work
from ops.routing import Routing
from ops.tables import find_slots
from tests.ops.scene import Row, Scene
from tests.ops.test_attention import attend, make_spans, read_items
from tools.kernels.matrices import random_matrix

pytestmark = pytest.mark.usefixtures("tensor_cores")

TREE = [0, 0, 0, 1, 2, 4]  # each node's parent
PATH = [0, 2, 4, 5]
# Every row is of one text, and has a token at one of the positions from 510 to 513.
STEPS = [
    [Row(510), Row(511, slack=2), Row(512, slack=31), Row(513)],
    [Row(490, 30, True)],
    [Row(511, 2, True), Row(513, 9, True)],
    [Row(510, 6, slack=5)],
    [Row(513), Row(512, shared=512), Row(510, 6, shared=500), Row(511, shared=260)],
]


def attend_to_text(geometry, queries, entries, rows):
    """Each (position, output) that the step has of the text. Other nodes get other keys."""
    from ops.attention.tiled import TiledAttention

    scene = Scene(rows, queries.device, geometry.page_size, len(TREE), padding=1, parents=TREE)
    cache = scene.cache(geometry.num_kv_heads, geometry.head_dim, queries.dtype)[: len(entries)]
    on_path = []
    for index, (row, start) in enumerate(zip(rows, scene.spans.start.tolist(), strict=True)):
        own = PATH if row.width == len(TREE) else range(row.width)
        keys = scene.ints([*range(row.length), *(row.length + node for node in own)])
        slots = find_slots(scene.tables.pages, index, keys, geometry.page_size)
        cache[:, slots] = entries[:, : len(keys)]
        on_path += [start + node for node in own]
    step = scene, geometry, queries[scene.places.position]
    if geometry.has_fp8_cache:
        cache = cache.to(torch.float8_e4m3fn)
    outputs = attend(TiledAttention, *step, cache)
    expected = attend(PlainAttention, *step, cache)
    torch.testing.assert_close(outputs, expected, atol=0.03, rtol=0)
    return zip(scene.places.position[on_path].tolist(), outputs[on_path], strict=True)


def count_variants(geometry, randn):
    """The most different outputs that any position gets."""
    queries = 2 * randn(530, geometry.num_heads, geometry.head_dim, dtype=geometry.dtype)
    shape = 1 if geometry.latent_dim else 2, 530, geometry.num_kv_heads, geometry.head_dim
    entries, variants = randn(*shape, dtype=geometry.dtype), [set() for _ in queries]
    for rows in STEPS:
        for position, output in attend_to_text(geometry, queries, entries, rows):
            variants[position].add(tuple(output.flatten().tolist()))
    return max(map(len, variants))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        pytest.param({"windows": {270}}, marks=pytest.mark.slow),
        pytest.param({"has_fp8_cache": True}, marks=pytest.mark.slow),
        pytest.param({"dtype": torch.float32}, marks=pytest.mark.slow),
        pytest.param({"num_heads": 16, "head_dim": 576, "latent_dim": 512}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_attention_gives_a_token_the_same_bits_in_any_step(
    randn, half, request, monkeypatch, fields
):
    from ops.attention import tiled

    monkeypatch.setattr(tiled, "MIN_SAVED_BYTES", 1)
    if "has_fp8_cache" in fields:
        request.getfixturevalue("fp8")
    geometry = Geometry(7, 1, 128, half, {0}, 4, len(TREE), is_invariant=True)._replace(**fields)
    assert count_variants(geometry, randn) == 1


@pytest.mark.slow
def test_the_usual_attention_does_not(randn, half):
    assert count_variants(Geometry(7, 1, 128, half, {0}, 4, len(TREE)), randn) > 1


row_strategy = st.tuples(
    st.sampled_from([1, 1, 1, 2, 5, 31, 60, 900]),
    st.integers(0, 3000) | st.integers(0, 130_000),
    st.sampled_from([0, 128, 256, 700, 2000, 100_000]),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(row_strategy, min_size=1, max_size=30), st.integers(1, 2000), st.integers(1, 31))
def test_only_a_tokens_first_item_has_several_splits(rows, num_lanes, max_width):
    spans = make_spans(rows)
    num_tokens = int(spans.width.sum())
    runs = splits.find_runs(spans, np.zeros_like(spans.length), 2, 1, max_width)
    tilings = Tiling(2, num_lanes), Tiling(18, num_lanes)
    work = plan_work(runs, num_tokens, *tilings, splits.split_keys)

    num_parts = np.diff(work[HEADER_SIZE:][: num_tokens + 1])
    assert num_parts.sum() <= max_parts(num_tokens)
    items = np.array([item for kind in read_items(work, num_tokens) for item in kind])
    for row, start, width, length, _ in zip(*spans, strict=True):
        for token in {start, start + width // 2, start + width - 1}:
            own = items[(items[:, 0] <= token) & (token < items[:, 0] + items[:, 1])]
            _, widths, sources, firsts, ends, parts = own[own[:, 5].argsort()].T
            assert parts.tolist() == [*range(num_parts[token])]
            assert firsts.tolist() == [0, *ends[:-1]] and ends[-1] > length + token - start
            assert not (firsts % SPLIT_KEYS).any() and all((ends - firsts)[1:] <= SPLIT_KEYS)
            for source, end in zip(sources[sources != row], ends, strict=False):
                assert spans.shared[source + 1 : row + 1].min() >= end
            if 1 < width <= max_width:  # a tree's own keys, wherever its true length puts them
                shared = spans.shared[row : row + 2].max()
                assert all((widths == 1) | (ends <= max(length - 31, shared)))


def test_a_short_prefix_gives_way_to_long_ones_when_parts_run_out():
    on_one_document = [(1, 20_010, 288), *[(1, 20_010, 20_000)] * 63]
    spans = make_spans(on_one_document * 2)
    (level,) = splits.find_runs(spans, np.zeros_like(spans.length), 2, 1, 1).prefixes
    assert (level.width.tolist(), level.end_key.tolist()) == ([64, 64], [19_968, 19_968])


@pytest.mark.parametrize("layout", ["plain", "fp8-block", "fp8-rounding", "4-bit"])
def test_products_give_a_token_the_same_bits_among_any_number(randn, half, fp8, layout):
    from ops.kernels.linear import gated_linear, linear, write_logits

    hidden, bias = randn(600, 512, dtype=half), randn(128, dtype=half)
    weight = random_matrix(layout, (128, 512), half, hidden.device)

    def multiply(count):
        own, logits = hidden[-count:], randn(count, 128)
        results = [*linear(own, weight, bias, True, True), gated_linear(own, weight, bias, True)]
        if layout == "plain":
            write_logits(own, weight, logits, True)
            results.append(logits)
        return [result[-1].tolist() for result in results]

    assert len(multiply(1)) > 2 + (layout == "plain")  # the product is split
    assert all(multiply(count) == multiply(1) for count in (40, 128, 129, 600))


def test_so_do_a_router_and_the_products_of_heads(randn, half):
    from ops.kernels.linear import multiply_heads
    from ops.kernels.routing import choose_experts

    hidden, router = randn(130, 512, dtype=half), randn(8, 512, dtype=half) / 20
    weights = randn(2, 256, 48, dtype=half).mT / 16

    def compute(count):
        heads, outputs = hidden[-count:].view(count, 2, 256), randn(count, 2, 64, dtype=half)
        multiply_heads(heads, weights, outputs[..., :48], True)
        expected = torch.einsum("hoi,thi->tho", weights.float(), heads.float())
        torch.testing.assert_close(outputs[..., :48].float(), expected, atol=0.03, rtol=0)
        _, gains = choose_experts(hidden[-count:], router, None, Routing(2), True)
        return outputs[-1, :, :48].tolist(), gains[-1].tolist()

    assert compute(130) == compute(1)
