import random

import pytest
import torch

from tests.models import reference_logprobs, save_model
from tools.soak.__main__ import main
from tools.soak.memory import measure_growth
from tools.soak.reference import Reference
from tools.soak.run import Outcome, judge
from tools.soak.traffic import Answer, Tally

PROMPT = [5, 6, 7]
IDLE = {"num_pages": 10, "num_free_pages": 4, "num_cached_pages": 6, "num_preemptions": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_model(folder, "llama"), Reference(folder, "float32", "cpu")


def answer(oracle, is_greedy=False, error=0.0):
    """Unlikely tokens, with their true logprobs plus the error."""
    tokens = [8, 9]
    logprobs = reference_logprobs(oracle, PROMPT, tokens)[[0, 1], tokens] + torch.tensor([0, error])
    return Answer(PROMPT, is_greedy, tokens, logprobs.tolist(), "length")


def test_each_kind_of_fault_fails_the_soak(model):
    oracle, reference = model

    def passes(load=IDLE, growth_mib=1.0, **tally):
        tally = Tally(1, **{"samples": [answer(oracle)]} | tally)
        return judge(
            Outcome({"dtype": "float32"}, tally, {"rank 0": growth_mib}, load), reference, 32
        )

    assert passes()
    assert not passes(samples=[answer(oracle, error=0.01)])
    assert not passes(samples=[answer(oracle, error=torch.nan)])
    assert not passes(samples=[answer(oracle, is_greedy=True)])
    assert not passes(samples=[])
    assert not passes(wrong=["too short"])
    assert not passes(lost=["closed"])
    assert not passes(load=IDLE | {"num_free_pages": 3})
    assert not passes(load=None)
    assert not passes(growth_mib=33)


def test_a_warm_up_or_a_spike_is_not_growth():
    assert measure_growth([0, 50, 90, 100, 100, 100, 100, 100, 100, 100, 900, 100]) == 0
    assert measure_growth(list(range(40))) == 20


def test_answers_are_sampled_from_the_whole_run():
    tally, rng = Tally(100), random.Random(0)
    for number in range(1000):
        tally.add(Answer([number], False), rng)
    assert len(tally.samples) == 100
    assert 35 < sum(sample.prompt[0] >= 500 for sample in tally.samples) < 65


@pytest.mark.slow
def test_a_short_soak_of_two_ranks(capsys):
    assert main(["--minutes=0.2", "--checks=50", "--max-growth=200"]) == 0
    printed = capsys.readouterr().out
    assert "rank 1:" in printed
    assert "preemptions    0" not in printed
