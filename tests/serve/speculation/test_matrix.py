"""With speculation, in float32, every output is the one without it.

The engines cover every pair of their settings, and each serves requests that cover every pair of
theirs. So any two features meet.
"""

import re
from functools import cache
from itertools import combinations, product
from types import SimpleNamespace

import pytest

from serve.grammar.constraint import GrammarConstraint, Rules
from serve.grammar.vocabulary import Vocabulary
from serve.plan import StepCosts
from serve.request import Sampling
from tests.graphs import Graph, simulate_graphs
from tests.offline import CPU, Offline, random_prompts

LETTERS = "abcdefghijklmnopqrstuvw"
GRAMMAR = "start: /([a-h]{1,3}[i-w][a-w]){3,}/"
TREE = {"speculative_num_steps": 2, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 4}
ENGINES = {
    "drafter": ["ngram", "standalone", "eagle", "eagle3", "nextn"],
    "shape": [{"speculative_num_steps": 3}, TREE],
    "num_ranks": [1, 2],
    "disable_cuda_graph": [False, True],
    "chunked_prefill_size": [7, 64],
    "page_size": [4, 1],
    "disable_overlap_schedule": [False, True],
    "disable_radix_cache": [False, True],
    "max_total_tokens": [4096, 96],
}
REQUESTS = {
    "draw": [{"temperature": 0}, {"temperature": 1.5}, {"top_k": 6, "top_p": 0.9, "min_p": 0.02}],
    "penalties": [{}, {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {3: 1}}],
    "logprobs": [{}, {"top_logprobs": 2, "prompt_logprobs_start": 9, "watched_tokens": (1, 2)}],
    "stops": [{}, {"stop_tokens": frozenset({0, 5}), "min_tokens": 7}],
    "has_grammar": [False, True],
    "shares_prefix": [False, True],
    "fills_context": [False, True],
}
CONTEXT = 48


def cover_pairs(factors):
    """Few cases in which each value of each factor meets each value of every other."""
    cases = list(product(*(range(len(values)) for values in factors.values())))
    pairs = {case: set(combinations(enumerate(case), 2)) for case in cases}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[chosen[-1]]
    return [
        {name: factors[name][i] for name, i in zip(factors, case, strict=True)} for case in chosen
    ]


@cache
def letters():
    tokenizer = SimpleNamespace(
        list_token_bytes=lambda _: [b"<end>", *(letter.encode() for letter in LETTERS)],
        special_tokens={0},
        encode=lambda text, **_: [1 + LETTERS.index(c) for c in text if c in LETTERS],
    )
    return Vocabulary(tokenizer, 24, [0])


def serve_requests(engine):
    prompts, settings, constraints = [], [], []
    (prefix,) = random_prompts([13], 24)
    for seed, case in enumerate(cover_pairs(REQUESTS) * 2):
        prompts += random_prompts([3 + seed], 24, prefix if case["shares_prefix"] else (), seed)
        fields = case["draw"] | case["penalties"] | case["logprobs"] | case["stops"]
        constraint = None
        if case["has_grammar"]:
            fields["stop_tokens"] = stops = fields.get("stop_tokens", frozenset({0}))
            rules = {"stop_tokens": stops, "min_tokens": fields.pop("min_tokens", 0)}
            matcher = letters().compile(GRAMMAR)
            constraint = GrammarConstraint(Rules(vocabulary=letters(), matcher=matcher, **rules))
        max_tokens = CONTEXT - len(prompts[-1]) if case["fills_context"] else 14
        settings.append(Sampling(max_tokens=max_tokens, seed=seed, **fields))
        constraints.append(constraint)
    return engine.generate(prompts, settings, constraints)


def list_numbers(reply):
    entries = [*reply.prompt_logprobs, *reply.logprobs]
    return [x for e in entries for x in (e.chosen, *e.watched, *(value for _, value in e.top))]


@pytest.fixture(scope="module")
def plain(pairs):
    return cache(lambda folder: serve_requests(Offline(folder, context_length=CONTEXT)))


@pytest.mark.parametrize("case", cover_pairs(ENGINES), ids=lambda case: case["drafter"])
def test_speculation_changes_no_output(pairs, plain, random_widths, device, monkeypatch, case):
    options = dict(case)
    pair, shape = pairs(options.pop("drafter")), options.pop("shape")
    options |= {
        "context_length": CONTEXT,
        "max_running_requests": 5,
        "schedule_conservativeness": 0,
    }
    device = device if case["num_ranks"] == 1 else CPU  # threads stand in for several ranks
    if device == CPU and not case["disable_cuda_graph"]:
        simulate_graphs(monkeypatch)
    engine = Offline(pair.folder, device, **options, **shape, **pair.options)
    engine.scheduler._costs = StepCosts([999], [1.0], 1e-9, 1e-9)  # timings would vary the steps
    mixed_yields, moves, commit = [], [], engine.scheduler.commit

    def count_and_commit(result):
        step = engine.scheduler._in_flight[0]
        mixed_yields.extend(map(len, result.tokens if len(step.seats) > step.num_streams else ()))
        return commit(result)

    def count_moves(plan, sizes, follow=engine.runner.drafter.follow):
        num_stream_tokens = plan.rows["width"][: plan.num_streams].sum()
        nodes = engine.runner.sampler.accepted[:num_stream_tokens, 0].tolist()
        moves.append(any(node > place for place, node in enumerate(nodes)))
        follow(plan, sizes)

    engine.scheduler.commit, engine.runner.drafter.follow = count_and_commit, count_moves

    replies = serve_requests(engine)

    for reply, expected in zip(replies, plain(pair.folder), strict=True):
        assert (reply.tokens, reply.finish) == (expected.tokens, expected.finish)
        assert list_numbers(reply) == pytest.approx(list_numbers(expected), abs=1e-3)
    assert max(mixed_yields) > 1
    assert any(moves) == (shape is TREE and case["drafter"] != "ngram")  # a second branch
    assert (engine.scheduler.num_preemptions > 0) == (case["max_total_tokens"] == 96)
    assert any(reply.num_cached_tokens for reply in replies) != case["disable_radix_cache"]
    assert bool(engine.runner.graph_sizes) != case["disable_cuda_graph"]
    assert device != CPU or case["disable_cuda_graph"] or Graph.num_replays > 50
    for follower in engine.followers:
        for ours, theirs in zip(engine.runner.table.rows, follower.table.rows, strict=True):
            assert ours.equal(theirs)


def test_the_plain_outputs_reach_what_they_are_meant_to(pairs, plain):
    plain = plain(pairs("ngram").folder)
    cases = cover_pairs(REQUESTS) * 2
    assert {reply.finish.reason for reply in plain} == {"stop", "length"}
    assert any(len(reply.prompt + reply.tokens) == CONTEXT for reply in plain)
    for reply in (reply for reply, case in zip(plain, cases, strict=True) if case["has_grammar"]):
        text = "".join(LETTERS[token - 1] for token in reply.tokens)
        assert re.match("([a-h]{1,3}[i-w][a-w]){2}", text)
