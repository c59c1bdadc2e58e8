"""The whole GPU path but for graphs and FlashInfer, in Triton's interpreter."""

import pytest
import torch

from ops import dispatch
from serve.request import Sampling
from serve.runner import warmup
from tests.models import save_model, worst_error
from tests.offline import Offline, random_prompts


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the kernels themselves")
def test_the_kernels_serve_a_model(kernel_device, monkeypatch, tmp_path):
    reference = save_model(tmp_path, "qwen3", dtype=torch.float16, num_hidden_layers=1)
    costs = Offline(tmp_path, chunked_prefill_size=24).runner.costs
    monkeypatch.setattr(warmup.Trials, "measure_costs", lambda _: costs)
    monkeypatch.setattr(dispatch, "uses_kernels", lambda _: True)
    engine = Offline(tmp_path, dtype="float16", chunked_prefill_size=24)
    sampling = Sampling(max_tokens=4, top_p=0.9, repetition_penalty=1.2, top_logprobs=3)

    replies = engine.generate(random_prompts([3, 40]), sampling)

    assert max(worst_error(reference, reply) for reply in replies) < 0.03
