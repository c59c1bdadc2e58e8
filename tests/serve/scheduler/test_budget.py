from bisect import bisect_left

import pytest

from serve.plan import StepCosts
from serve.scheduler.budget import MIN_CHUNK, Backlog, Streams, count_pairs, prompt_budget
from tests.serve.scheduler.simulation import Simulation

H100_7B = StepCosts(
    sizes=[1, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384],
    step_ms=[5.13, 5.24, 5.38, 5.56, 6.65, 11.7, 20.2, 39.5, 78.0, 155.0, 310.0],
    read_ms=2.5e-5,
    pair_ms=7.5e-7,
)
MAX_CHUNK = 8192


def chunk(num_streams, backlog):
    streams = Streams(num_streams, num_streams, num_keys=1024 * num_streams, num_shared_keys=0)
    budget = prompt_budget(H100_7B, streams, backlog, MAX_CHUNK)
    return budget.chunk(backlog.context, backlog.num_tokens)


def test_with_no_streams_chunks_are_as_large_as_allowed():
    assert chunk(0, Backlog(1, 30_000, 0)) == MAX_CHUNK


def test_a_prompt_fills_the_step_up_to_the_knee():
    assert 32 + chunk(32, Backlog(1, 1024, 0)) == 256


def test_a_short_prompt_rides_in_one_step():
    assert chunk(32, Backlog(1, 80, 0)) == 80


def test_a_long_queue_gets_larger_chunks():
    assert chunk(128, Backlog(32, 32 * 1024, 0)) > chunk(128, Backlog(1, 1024, 0))


def test_chunks_shrink_as_their_attention_gets_dearer_but_never_vanish():
    near, far, absurd = (chunk(16, Backlog(1, 4096, context)) for context in (0, 10**5, 10**7))
    assert near > far > MIN_CHUNK
    assert absurd == pytest.approx(MIN_CHUNK, abs=1)


def predict_ms(streams, chunks):
    num_tokens = streams["width"].sum() + chunks["width"].sum()
    return (
        H100_7B.step_ms[bisect_left(H100_7B.sizes, num_tokens)]
        + H100_7B.read_ms * streams["length"].sum()
        + H100_7B.pair_ms * count_pairs(chunks["width"], chunks["length"]).sum()
    )


def test_streams_keep_their_pace_while_long_prompts_arrive():
    simulation = Simulation(H100_7B, num_rows=32, num_pages=4096, page_size=16, max_chunk=MAX_CHUNK)
    readers = [simulation.add([token] * 8, max_tokens=200) for token in range(16)]
    simulation.step()
    prompts = [simulation.add([token] * 12_000) for token in (100, 101)]
    while not simulation.outputs[prompts[-1]]:
        simulation.step()
        rows = simulation.plans[-1].rows
        assert simulation.plans[-1].num_streams == len(readers)
        assert predict_ms(rows[:16], rows[16:]) <= 2 * predict_ms(rows[:16], rows[:0])
