import math

import pytest

from tests.serve.scheduler.simulation import Simulation

DOCUMENT = list(range(100, 164))


def ask_about_the_document(simulation, count):
    return [simulation.add([*DOCUMENT, 1000 + index], max_tokens=2) for index in range(count)]


@pytest.mark.parametrize("max_chunk", [10, 512])
def test_a_prefix_that_arrives_256_times_is_computed_once(max_chunk):
    simulation = Simulation(num_rows=256, num_pages=512, max_chunk=max_chunk)
    requests = ask_about_the_document(simulation, 256)
    simulation.run()
    assert simulation.num_prompt_tokens_computed == len(DOCUMENT) + 256
    cached = [simulation.outputs[request][0].num_cached_tokens for request in requests]
    assert cached == [0] + [len(DOCUMENT)] * 255


@pytest.mark.parametrize("depth", [1, 2])
def test_the_others_take_over_a_prefix_whose_owner_is_aborted(depth):
    simulation = Simulation(num_rows=256, num_pages=512, max_chunk=16, depth=depth)
    owner, *_ = ask_about_the_document(simulation, 256)
    simulation.step()
    simulation.step(between=lambda: simulation.abort(owner))
    simulation.run()
    assert simulation.num_prompt_tokens_computed == len(DOCUMENT) + 255
    simulation.check_accounts()


def test_without_the_cache_every_prompt_is_computed():
    simulation = Simulation(policy={"shares_prefixes": False})
    ask_about_the_document(simulation, 3)
    simulation.run()
    assert simulation.num_prompt_tokens_computed == 3 * (len(DOCUMENT) + 1)
    assert simulation.scheduler.pool.num_free == simulation.capacity.num_pages


def test_the_output_of_a_running_request_is_shared():
    simulation = Simulation(depth=1)
    first = simulation.add([1, 2, 3], max_tokens=30)
    for _ in range(10):
        simulation.step()
    reply = [token for output in simulation.outputs[first] for token in output.tokens]
    assert simulation.serve([1, 2, 3, *reply]) == 12


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    simulation = Simulation(num_pages=7)
    first, second, third = ([token] * 9 for token in (1, 2, 3))
    cached = [simulation.serve(prompt) for prompt in (first, second, first, third, [4] * 5)]
    assert cached == [0, 0, 8, 0, 0]
    assert [simulation.serve(prompt) for prompt in (first, third, second)] == [8, 8, 4]


def test_non_finite_output_takes_its_pages_out_of_the_cache_at_once():
    simulation = Simulation(fault_rate=1.0)
    failing = simulation.add(DOCUMENT, max_tokens=8)
    simulation.step()
    simulation.step()
    assert simulation.outputs[failing][-1].finish.reason == "error"
    assert simulation.device.in_flight
    assert simulation.serve(DOCUMENT) == 0
    simulation.check_accounts()


def test_the_newest_request_is_preempted_and_the_oldest_never_pauses():
    simulation = Simulation(num_pages=12, depth=1, policy={"conservativeness": 0})
    oldest, newest = (simulation.add([token] * 4, max_tokens=40) for token in (1, 2))
    for _ in range(40):
        simulation.step()
    assert len(simulation.outputs[oldest]) == 40 > len(simulation.outputs[newest])
    simulation.run()
    assert simulation.scheduler.num_preemptions == 1


@pytest.mark.parametrize(("conservativeness", "num_admitted"), [(0, 8), (1, 5), (4, 2)])
def test_conservativeness_keeps_room_for_output(conservativeness, num_admitted):
    simulation = Simulation(num_pages=26, policy={"conservativeness": conservativeness})
    for token in range(8):
        simulation.add([token] * 4, max_tokens=41)
    simulation.step()
    assert simulation.scheduler.num_running == num_admitted
    simulation.run()
    assert (simulation.scheduler.num_preemptions == 0) == (conservativeness == 4)


def test_a_split_prompt_reserves_room_for_its_output_once():
    simulation = Simulation(num_pages=26, max_chunk=6, policy={"conservativeness": 4})
    for token in range(2):
        simulation.add([token] * 7, max_tokens=42)
    simulation.step()
    simulation.step()
    assert simulation.scheduler.num_running == 2


def test_prompts_stay_whole_on_request():
    simulation = Simulation(max_chunk=64, max_length=64, policy={"splits_prompts": False})
    for token in range(3):
        simulation.add([token] * 40)
    simulation.run()
    assert [plan.rows["width"].tolist() for plan in simulation.plans] == [[40]] * 3


def test_progress_counts_chunks_and_tokens():
    simulation = Simulation(max_chunk=16)
    simulation.serve(DOCUMENT, max_tokens=5)
    assert simulation.scheduler.progress == 3 + 5


@pytest.mark.parametrize("num_steps", [2, 6], ids=["in its prompt", "in its output"])
def test_computing_a_retracted_request_again_is_progress(num_steps):
    simulation = Simulation(max_chunk=16, policy={"shares_prefixes": False})
    simulation.add(DOCUMENT, max_tokens=20)
    for _ in range(num_steps):
        simulation.step()
    simulation.scheduler.preempt_all()
    simulation.step()
    simulation.step()
    while simulation.scheduler.requests:
        before = simulation.scheduler.progress
        simulation.step()
        assert simulation.scheduler.progress > before


def test_chunks_that_are_repeated_with_no_output_between_are_no_progress():
    simulation = Simulation(max_chunk=16, depth=1, policy={"shares_prefixes": False})
    simulation.add(DOCUMENT)
    for _ in range(3):
        simulation.step()
        simulation.scheduler._seating.preempt_all()  # as a fault in the policy might
    assert simulation.scheduler.progress == 1


def test_non_finite_prompt_logprobs_take_their_pages_out_of_the_cache():
    simulation = Simulation(max_chunk=16)
    failing = simulation.add(DOCUMENT, top_logprobs=0, prompt_logprobs_start=1)
    simulation.launch()
    simulation.device.in_flight[0].result.scores[3].chosen = math.nan
    simulation.commit()
    assert simulation.outputs.pop(failing)[-1].finish.reason == "error"
    assert simulation.serve(DOCUMENT) == 0
    simulation.check_accounts()


def test_an_admission_carries_the_sampling_settings():
    simulation = Simulation()
    settings = {"temperature": 0.5, "top_k": 3, "top_p": 0.25, "top_logprobs": 2}
    barred = {"min_tokens": 4, "stop_tokens": frozenset([5])}
    simulation.add([1, 2, 3], max_tokens=8, logit_bias={2: 1.5}, **barred, **settings)
    plan = simulation.launch()
    expected = settings | {"prompt_length": 3, "min_length": 7, "num_biases": 1, "num_stops": 1}
    assert {name: plan.admissions[name][0] for name in expected} == expected
    assert plan.biases.tolist() == [(0, 0, 2, 1.5), (0, 1, 5, -math.inf)]


def test_only_requests_with_the_same_salt_share_a_prefix():
    simulation, prompt = Simulation(), [1, 2, 3, 4] * 3
    salts = ["a", "", "ab", "a", "", "b"]
    assert [simulation.serve(prompt, cache_salt=salt) for salt in salts] == [0, 0, 0, 8, 8, 0]


def test_a_higher_priority_is_admitted_first_and_preempted_last():
    simulation = Simulation(num_rows=1)
    for seed, priority in enumerate([0, 5, -1, 5]):
        simulation.add([1, 2], seed=seed, priority=priority)
    simulation.run()
    order = [
        key + 2**31 for plan in simulation.plans for key in plan.admissions["key_low"].tolist()
    ]
    assert order == [1, 3, 0, 2]

    simulation = Simulation(num_pages=8, policy={"conservativeness": 0})
    requests = [simulation.add([1], max_tokens=28)]
    simulation.step()
    requests.append(simulation.add([2], max_tokens=28, priority=1))
    simulation.run()
    assert [simulation.outputs[r][-1].effort.num_preemptions > 0 for r in requests] == [True, False]


def test_while_none_is_admitted_a_preempted_request_ends_even_behind_an_urgent_one():
    simulation = Simulation(num_pages=8, policy={"conservativeness": 0})
    for token in (1, 2):
        simulation.add([token], max_tokens=28)
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    simulation.admits_new = False
    urgent = simulation.add([3], priority=1)
    while len(simulation.scheduler.requests) > 1:
        simulation.step()
    assert simulation.scheduler.requests == [urgent]
