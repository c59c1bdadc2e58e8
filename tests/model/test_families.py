import pytest
import torch

from tests.models import FAMILIES, reference_logprobs, save_model, worst_error
from tests.offline import Offline, greedy, random_prompts


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_with_chunks_and_cache_hits(family, tmp_path):
    reference = save_model(tmp_path, family)
    engine = Offline(tmp_path, chunked_prefill_size=23, page_size=4)
    (prefix,) = random_prompts([70], seed=1)
    prompts = random_prompts([1, 150]) + random_prompts([3, 40, 90], prefix=prefix)

    replies = engine.generate(prompts, greedy(12))

    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 0, 68, 68]
    assert max(worst_error(reference, reply) for reply in replies) < 2e-4
    (last,) = engine.generate(prompts[-1:], greedy(1))
    expected = reference_logprobs(reference, last.prompt, last.tokens)
    torch.testing.assert_close(engine.runner.logits[:1].log_softmax(1), expected, atol=2e-4, rtol=0)


def test_bfloat16_is_close(tmp_path):
    reference = save_model(tmp_path, "qwen2", dtype=torch.bfloat16)
    replies = Offline(tmp_path, dtype="bfloat16").generate(random_prompts([5, 60]), greedy(8))
    assert max(worst_error(reference, reply) for reply in replies) < 0.25
