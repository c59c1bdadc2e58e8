import numpy as np
import pytest
from msgspec.structs import replace

from serve.plan import Capacity, StepCosts
from serve.scheduler.budget import Streams
from serve.scheduler.drafts import DraftPolicy

CAPACITY = Capacity(
    num_rows=512, num_pages=1, page_size=1, max_length=1, max_chunk=1, max_width=8, max_depth=7
)
SIZES = [1, 2, 4, 8, 32, 128, 256, 512, 2048]
# Bound by memory up to 128 tokens, and by arithmetic after.
GPU = StepCosts(SIZES, [5 * max(size / 128, 1) for size in SIZES], 1e-9, 1e-9)
WITH_A_MODEL = replace(GPU, draft_ms=[0.6] * len(SIZES))


def play(costs, rates, num_steps=400):
    """Each step's drafts for streams with these rates, [num_steps, num_streams], and the speed."""
    policy, rng = DraftPolicy(CAPACITY, costs), np.random.default_rng(0)
    rates = np.broadcast_to(rates, (num_steps, np.shape(rates)[-1]))
    rows, chosen, num_tokens, total_ms = np.arange(rates.shape[1]), [], 0, 0.0
    policy.start(rows.tolist())
    for step_rates in rates:
        counts = policy.choose(rows, np.full(len(rows), 99), Streams(len(rows), len(rows), 0, 0))
        runs = (rng.random((len(rows), 7)) < step_rates[:, None]).cumprod(axis=1).sum(axis=1)
        accepted = np.minimum(runs, counts)
        policy.observe(rows, counts, accepted, None if costs.draft_ms else runs > 0)
        chosen.append(counts)
        num_tokens += len(rows) + accepted.sum()
        total_ms += np.interp(len(rows) + counts.sum(), SIZES, costs.step_ms)
        total_ms += counts.max() * max(costs.draft_ms, default=0)
    plain_ms = np.interp(len(rows), SIZES, costs.step_ms)
    return np.array(chosen), num_tokens / total_ms * plain_ms / len(rows)


@pytest.mark.parametrize("costs", [GPU, WITH_A_MODEL])
@pytest.mark.parametrize("num_streams", [1, 32, 128, 512])
@pytest.mark.parametrize("rate", [0, 0.2, 0.6])
def test_the_predicted_speed_is_never_3_percent_below_that_without_drafts(costs, num_streams, rate):
    assert play(costs, [rate] * num_streams)[1] > 0.97


@pytest.mark.parametrize(("costs", "least"), [(GPU, 4.5), (WITH_A_MODEL, 2.6)])
def test_a_lucky_stream_drafts_deep(costs, least):
    assert play(costs, [0.9])[1] > least


def test_spare_capacity_goes_to_the_lucky_streams():
    chosen, _ = play(GPU, [0.95] * 4 + [0.05] * 96)
    assert chosen.sum(axis=1).max() == 128 - 100
    assert chosen[50:, :4].mean() > 5 > 0.1 > chosen[50:, 4:].mean()


@pytest.mark.parametrize(("costs", "lag"), [(GPU, 5), (WITH_A_MODEL, 100)])
def test_a_stream_drafts_again_when_its_luck_turns(costs, lag):
    chosen, _ = play(costs, [[0.0]] * 200 + [[1.0]] * 200)
    assert chosen[100:200].mean() < 0.2
    assert chosen[200 + lag :].min() >= 4


def test_drafts_stay_within_a_streams_pages():
    policy, rows = DraftPolicy(CAPACITY, GPU), np.arange(3)
    assert policy.choose(rows, np.array([0, 2, 50]), Streams(3, 3, 0, 0)).tolist() == [0, 2, 7]
