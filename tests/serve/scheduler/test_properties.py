"""Random traffic against the simulated device, which holds the invariants."""

import random
from collections import Counter

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve.plan import StepCosts
from tests.serve.scheduler.simulation import VOCAB_SIZE, Simulation, output_alone

STEEP_COSTS = StepCosts([4, 8, 24, 48, 256], [1.0, 1.0, 1.5, 3.0, 9.0], 1e-3, 1e-3)
EVENTS = [
    *("stop", "length", "error", "abort", "preemption"),
    *("cache hit", "mixed step", "split prompt", "shared read", "draft", "score"),
]


@st.composite
def simulations(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    page_size, max_length = one_of(1, 3, 16), one_of(48, 12)
    splits_prompts = one_of(True, True, False)
    return Simulation(
        one_of(None, STEEP_COSTS),
        depth=one_of(2, 1),
        fault_rate=one_of(0, 0, 0.005, 0.03),
        seed=draw(st.integers(0, 2**16)),
        policy={
            "shares_prefixes": one_of(True, True, True, False),
            "splits_prompts": splits_prompts,
            "conservativeness": one_of(0, 1, 4),
        },
        num_rows=one_of(8, 3, 2, 1),
        num_pages=-(-int(max_length * one_of(1, 1.5, 2.5, 8)) // page_size),
        page_size=page_size,
        max_length=max_length,
        max_chunk=one_of(64, 17, 5, 1) if splits_prompts else max_length,
        max_width=(max_width := draw(st.integers(1, 4))),
        max_depth=max_width - 1,
    )


def add_request(simulation, rng):
    """Often a repeat of an earlier prompt, a branch off it, or the next turn after its reply."""
    max_length, prompt = simulation.capacity.max_length, []
    if simulation.outputs and rng.random() < 0.8:
        earlier = rng.choice(list(simulation.outputs)[-4:])
        text = [*earlier.prompt, *output_alone(earlier)[0]]
        prompt = text[: rng.choice([len(earlier.prompt), rng.randint(1, len(text))])]
    if not prompt or rng.random() < 0.6:
        prompt += rng.choices(range(VOCAB_SIZE), k=rng.randint(1, max_length // 3))
    prompt = prompt[: rng.choice([max_length // 2, max_length - 1])]
    simulation.add(
        prompt,
        max_tokens=rng.randint(0, max_length - len(prompt)),
        seed=rng.randrange(2),
        priority=rng.choice([0, 0, 0, 1, -5]),
        cache_salt=rng.choice(["", "", "", "", "a", "ab"]),
        prompt_logprobs_start=rng.randint(1, len(prompt)) if rng.random() < 0.15 else None,
        stop_tokens=frozenset([0] if rng.random() < 0.3 else []),
    )


def run_traffic(simulation, rng, num_requests=20):
    arrival_rate, abort_rate = rng.choice([0.1, 0.4, 0.8]), rng.choice([0, 0.03, 0.2])

    def clients():
        while len(simulation.outputs) < num_requests and rng.random() < arrival_rate:
            add_request(simulation, rng)
        if simulation.outputs and rng.random() < abort_rate:
            simulation.abort(rng.choice(list(simulation.outputs)))

    while len(simulation.outputs) < num_requests or (simulation.is_busy and rng.random() < 0.98):
        clients()
        simulation.step(between=clients)
    simulation.run()
    simulation.check_accounts()


def test_every_request_gets_the_output_it_would_get_alone():
    events = Counter()

    @settings(
        max_examples=800, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(simulations(), st.integers(0, 2**32))
    def check(simulation, seed):
        run_traffic(simulation, random.Random(seed))
        events.update(simulation.count_events())

    check()
    assert not {event: events[event] for event in EVENTS if events[event] < 50}
