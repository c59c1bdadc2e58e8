import pytest
import torch

from model.batch import Batch
from model.errors import ModelError
from serve.runner import runner
from tests.drafter import ScriptedDrafter
from tests.models import FAMILIES, reference_logprobs, save_model, worst_error
from tests.offline import Offline, greedy, random_prompts

MIXTURES = ["qwen3-moe", "mixtral", "deepseek", "deepseek-plain-queries"]


def generate_with_chunks_and_cache_hits(folder, device, **options):
    sizes = {"chunked_prefill_size": 23, "page_size": 4, "max_running_requests": 8}
    engine = Offline(folder, device, **sizes, **options)
    (prefix,) = random_prompts([70], seed=1)
    prompts = random_prompts([1, 150]) + random_prompts([3, 40, 90], prefix=prefix)
    replies = engine.generate(prompts, greedy(12))
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 0, 68, 68]
    return engine, replies


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_with_chunks_and_cache_hits(family, tmp_path, device):
    reference = save_model(tmp_path, family)

    engine, replies = generate_with_chunks_and_cache_hits(tmp_path, device)

    assert max(worst_error(reference, reply) for reply in replies) < 2e-4
    (last,) = engine.generate([replies[-1].prompt], greedy(1))
    expected = reference_logprobs(reference, last.prompt, last.tokens)
    torch.testing.assert_close(
        engine.runner.sampler.logits[:1].log_softmax(1).cpu(), expected, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize(
    ("num_ranks", "ep_size"), [(2, 1), (2, 2), pytest.param(5, 2, marks=pytest.mark.slow)]
)
def test_experts_on_several_ranks(tmp_path, device, family, num_ranks, ep_size):
    reference = save_model(tmp_path, family)
    ranks = {"num_ranks": num_ranks, "ep_size": ep_size}
    _, replies = generate_with_chunks_and_cache_hits(tmp_path, device, **ranks)
    assert max(worst_error(reference, reply) for reply in replies) < 2e-4


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "phi", "gemma3", "qwen2-moe"]
)
@pytest.mark.parametrize("num_ranks", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_the_other_families_on_several_ranks(tmp_path, device, family, num_ranks):
    reference = save_model(tmp_path, family)
    _, replies = generate_with_chunks_and_cache_hits(tmp_path, device, num_ranks=num_ranks)
    assert max(worst_error(reference, reply) for reply in replies) < 2e-4


@pytest.mark.parametrize("family", ["deepseek", "gemma3"])
def test_trees_of_drafts(device, random_widths, tmp_path, family):
    reference = save_model(tmp_path, family)
    prompts = random_prompts([1, 40])
    plain = Offline(tmp_path).generate(prompts, greedy(16))
    recipe = ScriptedDrafter.recipe([reply.prompt + reply.tokens for reply in plain], 320)

    engine = Offline(tmp_path, device, recipe, page_size=4, max_running_requests=4)
    replies = engine.generate(prompts, greedy(16))

    assert max(count for reply in replies for count in reply.yields) > 2
    assert max(worst_error(reference, reply) for reply in replies) < 1e-3


@pytest.mark.parametrize("family", ["deepseek", "gemma3"])
def test_a_tap_gets_the_stream_that_enters_its_layer(tmp_path, monkeypatch, family):
    reference, (prompt,) = save_model(tmp_path, family), random_prompts([9])
    engine, taps = Offline(tmp_path), {layer: torch.empty(9, 96) for layer in (0, 1)}
    monkeypatch.setattr(runner, "Batch", lambda *fields: Batch(*fields[:3], taps))

    engine.generate([prompt], greedy(1))

    expected = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    for layer, tap in taps.items():
        torch.testing.assert_close(tap, expected[layer][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "deepseek", "phi"])
def test_bfloat16_is_close(tmp_path, device, family):
    fields = {"first_k_dense_replace": 2} if family == "deepseek" else {}  # no choices to flip
    reference = save_model(tmp_path, family, dtype=torch.bfloat16, **fields)
    engine = Offline(tmp_path, device, dtype="bfloat16")
    replies = engine.generate(random_prompts([5, 60]), greedy(8))
    assert max(worst_error(reference, reply) for reply in replies) < 0.25


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"ep_size": 2}, "this LlamaForCausalLM has no experts"),
        ("mixtral", {"ep_size": 2}, "--ep-size 2 is more than the 1 ranks"),
        ("deepseek", {"json_model_override_args": {"n_group": 5}}, "2 of 5 equal groups"),
        ("deepseek", {"json_model_override_args": {"scoring_func": "softmax"}}, "scoring_func"),
    ],
)
def test_experts_that_cannot_be_served_are_refused(tmp_path, family, options, message):
    save_model(tmp_path, family)
    with pytest.raises(ModelError, match=message):
        Offline(tmp_path, **options)
