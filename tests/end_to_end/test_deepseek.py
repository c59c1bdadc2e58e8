"""The command line of a DeepSeek-V3 deployment, on a small FP8 checkpoint and its NextN."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.server import Server
from tests.heads import NextN
from tests.models import save_model
from tests.offline import random_prompts
from tests.quantized import FORMATS, quantize_folder

COMMAND = """
--model-path {model} --tp 8 --trust-remote-code --speculative-draft-model-path {draft}
--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 2
--speculative-num-draft-tokens 4 --cuda-graph-bs 1 2 4 8 16 32 40 48 56 64 128
--max-running-requests 128 --enable-metrics --host 127.0.0.1 --port 3000 --enable-mixed-chunk
"""


def serve_a_mixed_load(flags, **launch):
    rng, (prefix,) = random.Random(0), random_prompts([70], 24)
    prompts = random_prompts([1, 400, 30, 9, 200, 3], 24) + random_prompts([2, 90, 5], 24, prefix)
    bodies = [
        {
            "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": rng.randint(5, 40),
                "temperature": rng.choice([0, 1.5]),
                "frequency_penalty": rng.choice([0, 0.1]),
                "sampling_seed": seed,
                "ignore_eos": True,
            },
        }
        for seed, prompt in enumerate(prompts)
    ]
    server = Server(*flags, port=3000, timeout_s=600, **launch)
    with server, ThreadPoolExecutor(5) as clients:
        return list(clients.map(lambda body: server.fetch("/generate", body), bodies))


def check_that_speculation_changes_nothing(folder, more, **launch):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    model = save_model(plain := folder / "plain", "deepseek", vocab_size=24, **heads)
    NextN(folder / "plain-draft", model, plain)
    quantize_folder(plain, folder / "model", *FORMATS["fp8-block"])
    quantize_folder(folder / "plain-draft", folder / "draft", *FORMATS["fp8-block"])
    flags = COMMAND.format(model=folder / "model", draft=folder / "draft").split() + more

    replies = serve_a_mixed_load(flags, **launch)

    expected = serve_a_mixed_load([*flags, "--speculative-algorithm", "NONE"], **launch)
    assert [reply["output_ids"] for reply in replies] == [reply["output_ids"] for reply in expected]
    assert sum(reply["meta_info"]["spec_num_correct_drafts"] for reply in replies) > 0


@pytest.mark.slow
def test_eight_ranks_give_the_output_that_they_give_without_speculation(tmp_path):
    check_that_speculation_changes_nothing(tmp_path, [], num_ranks=8)


@pytest.mark.gpu
def test_so_do_two_over_nccl_with_graphs(tmp_path):
    more = "--tp 2 --dtype float32 --max-total-tokens 4096 --chunked-prefill-size 64"
    more += " --max-running-requests 8 --cuda-graph-bs 1 8"
    # On one card a collective takes so long that the scheduler itself would never draft.
    launch = {"module": "tests.end_to_end.drafting", "env": {"RECORDS": tmp_path}}
    check_that_speculation_changes_nothing(tmp_path, more.split(), num_ranks=2, **launch)
