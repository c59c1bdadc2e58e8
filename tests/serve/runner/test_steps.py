"""What the step must not change, on the GPU where there is one."""

import pytest
import torch
from msgspec.structs import replace

from serve.request import Sampling
from tests.drafter import ScriptedDrafter
from tests.graphs import simulate_graphs
from tests.models import reference_logprobs, save_model, worst_error
from tests.offline import Offline, Reply, greedy, random_prompts

SEEDED = Sampling(max_tokens=40, temperature=0.9, top_p=0.95, top_k=30, seed=3, top_logprobs=2)
PENALIZED = replace(SEEDED, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=0.2)
SMALL = {"page_size": 4, "max_running_requests": 8, "chunked_prefill_size": 64}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder, "qwen2-windows")


@pytest.fixture
def engine(saved, device):
    return Offline(saved[0], device, **SMALL)


def test_an_output_does_not_depend_on_its_neighbours_or_on_preemption(saved, device, engine):
    prompts = random_prompts([1, 9, 30, 14, 50, 3])
    settings = [SEEDED, PENALIZED, greedy(40), replace(SEEDED, seed=4), PENALIZED, SEEDED]
    alone = [
        engine.generate([prompt], own)[0] for prompt, own in zip(prompts, settings, strict=True)
    ]
    cramped = Offline(saved[0], device, **SMALL, max_total_tokens=128, schedule_conservativeness=0)

    together = cramped.generate(prompts, settings)

    assert cramped.scheduler.num_preemptions > 0
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]


@pytest.mark.parametrize("pool_tokens", [4096, 160])
def test_trees_change_nothing_but_the_number_of_steps(
    saved, device, engine, pool_tokens, random_widths
):
    folder, reference = saved
    (prefix,) = random_prompts([21], seed=1)
    prompts = random_prompts([1, 9, 60]) + random_prompts([2, 5, 30], prefix=prefix)
    settings = [greedy(50), SEEDED, PENALIZED] * 2
    plain = engine.generate(prompts, settings)
    scripts = [reply.prompt + reply.tokens for reply in plain]
    options = SMALL | {"max_total_tokens": pool_tokens, "schedule_conservativeness": 0}
    drafting = Offline(folder, device, ScriptedDrafter.recipe(scripts, 320), **options)

    replies = drafting.generate(prompts, settings)
    (follow_up,) = drafting.generate([scripts[-1]], greedy(5))  # reads compacted pages

    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert max(worst_error(reference, reply) for reply in [*replies, follow_up]) < 1e-3
    assert {count for reply in replies for count in reply.yields} == {1, 2, 3, 4}
    assert any(0 < plan.num_streams < len(plan.rows) for plan in drafting.plans)
    assert (drafting.scheduler.num_preemptions > 0) == (pool_tokens == 160)
    assert follow_up.num_cached_tokens > len(prompts[-1]) or pool_tokens == 160


def test_penalties_and_biases_follow_their_formulas(saved, engine):
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": -0.9}
    (reply,) = engine.generate(random_prompts([8]), greedy(60, logit_bias={7: 6.0}, **penalties))

    inputs = torch.tensor([reply.prompt + reply.tokens[:-1]])
    counts = torch.zeros(320)
    for logits, token in zip(saved[1](inputs).logits[0, 7:], reply.tokens, strict=True):
        weakened = torch.where(logits > 0, logits / 1.5, logits * 1.5) - 0.4 * counts + 0.9
        logits = torch.where(counts > 0, weakened, logits)
        logits[7] += 6
        assert token == logits.argmax()
        counts[token] += 1
    assert counts[7] > 1


def test_a_stop_token_is_barred_until_the_minimum_length(saved, engine):
    settings = greedy(20, logit_bias={7: 100.0}, stop_tokens=frozenset({7}), min_tokens=5)
    (reply,) = engine.generate(random_prompts([8]), settings)
    assert (reply.tokens.index(7), len(reply.tokens), reply.finish.reason) == (5, 6, "stop")
    expected = reference_logprobs(saved[1], reply.prompt, reply.tokens)[-1, 7]
    assert reply.logprobs[-1].chosen == pytest.approx(expected.item(), abs=1e-3)


def test_a_request_can_fill_the_pool_to_its_last_slot(saved, device):
    engine = Offline(saved[0], device, **SMALL, max_total_tokens=64)
    (reply,) = engine.generate(random_prompts([30]), greedy(34))
    assert len(reply.tokens) == 34
    assert worst_error(saved[1], reply) < 1e-3


def test_a_request_that_meets_nan_fails_alone_and_leaves_no_trace(device, tmp_path):
    reference = save_model(tmp_path, "qwen2")
    reference.model.embed_tokens.weight[319] = torch.nan
    reference.save_pretrained(tmp_path)
    engine = Offline(tmp_path, device, **SMALL)
    prefix, healthy = random_prompts([20, 9], vocab_size=319)
    settings = greedy(10, logit_bias={319: -100.0})

    failed, neighbour = engine.generate([[*prefix, 319, 5], healthy], settings)
    (later,) = engine.generate([[*prefix, 5]], settings)

    assert (failed.tokens, failed.finish.reason) == ([], "error")
    assert later.num_cached_tokens == 0
    assert max(worst_error(reference, reply) for reply in (neighbour, later)) < 1e-3


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_a_prompts_logprobs_whether_or_not_it_is_cached(saved, device, num_ranks):
    device = device if num_ranks == 1 else torch.device("cpu")
    engine = Offline(saved[0], device, num_ranks=num_ranks, **SMALL)
    (prompt,) = random_prompts([150])
    starts = 1, 1, 102, 150
    settings = [greedy(0, prompt_logprobs_start=start, watched_tokens=(9, 4)) for start in starts]

    replies = engine.generate([prompt] * len(starts), settings)

    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 100, 148]
    assert {(len(reply.tokens), reply.finish.reason) for reply in replies} == {(0, "length")}
    for start, reply in zip(starts[:-1], replies, strict=False):
        scored = Reply(prompt[:start], prompt[start:], reply.prompt_logprobs)
        assert worst_error(saved[1], scored) < 1e-3
        expected = reference_logprobs(saved[1], scored.prompt, scored.tokens)[:, [9, 4]]
        watched = torch.tensor([entry.watched for entry in reply.prompt_logprobs])
        torch.testing.assert_close(watched, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "deepseek"])
def test_padding_that_is_nan_reaches_no_request(device, tmp_path, monkeypatch, family):
    """Padding has token 0."""
    reference = save_model(tmp_path, family)
    reference.model.embed_tokens.weight[0] = torch.nan
    reference.save_pretrained(tmp_path)
    if device.type == "cpu":
        simulate_graphs(monkeypatch)
    engine = Offline(tmp_path, device, **SMALL, cuda_graph_bs=(8, 64))

    replies = engine.generate(random_prompts([1, 9, 70]), greedy(12, logit_bias={0: -100.0}))

    assert max(worst_error(reference, reply) for reply in replies) < 1e-3
