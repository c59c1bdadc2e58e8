"""Models that run on Transformers' layers. `test_families` has those that every model gets."""

import json
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.phi import modeling_phi

from model.build import build_model, start_weights
from model.config_file import load_model_config
from model.errors import ModelError
from model.families.generic.norms import fuse_norms
from model.families.generic.waits import waits_for_gpu
from model.sharding import Shard
from tests.end_to_end.server import Server
from tests.graphs import Graph, simulate_graphs
from tests.models import SMALL, reference_logprobs, save_model, scaled, worst_error
from tests.offline import CPU, Offline, greedy, random_prompts

REMOTE_CODE = """
import transformers

class OwnConfig(transformers.PhiConfig):
    model_type = "own"

class OwnForCausalLM(transformers.PhiForCausalLM):
    config_class = OwnConfig
"""


def save_config(folder, name, **fields):
    config = getattr(transformers, f"{name}Config")(**SMALL | fields)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("Gemma2", {}, "Gemma2ForCausalLM is not supported: it needs soft-capping"),
        ("GptOss", {"num_local_experts": 4}, "it needs attention sinks"),
        ("Bloom", {}, "ALiBi"),
        ("Lfm2", {"full_attn_idxs": [1]}, "it has conv layers"),
        ("Bert", {}, "neither causal nor a sliding window"),
        ("Roberta", {"is_decoder": True, "pad_token_id": 1}, "differs from its own"),
    ],
)
def test_what_our_attention_lacks_is_refused_by_name(tmp_path, name, fields, reason):
    save_config(tmp_path, name, **fields)
    with pytest.raises(ModelError, match=reason):
        load_model_config(tmp_path)


def test_the_trial_finds_state_that_no_list_names(tmp_path, monkeypatch):
    def leaky(mlp, hidden, own=modeling_phi.PhiMLP.forward):
        return own(mlp, hidden + 0.05 * hidden.roll(1, dims=1))

    save_config(tmp_path, "Phi")
    monkeypatch.setattr(modeling_phi.PhiMLP, "forward", leaky)
    with pytest.raises(ModelError, match="its tokens meet outside attention"):
        load_model_config(tmp_path)


@pytest.mark.parametrize("option", [{"quantization": "fp8"}, {"ep_size": 2}])
def test_options_of_our_own_layers_are_refused(tmp_path, option):
    save_config(tmp_path, "Phi")
    with pytest.raises(ModelError, match="not supported for PhiForCausalLM"):
        load_model_config(tmp_path, **option)


def test_longrope_is_served_only_where_its_angles_are_fixed(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    fields = {"original_max_position_embeddings": 128, "rope_parameters": rope, "pad_token_id": 0}
    save_config(tmp_path, "Phi3", **fields)
    assert load_model_config(tmp_path).max_length == 128


def test_ranks_split_the_mlps(tmp_path):
    save_config(tmp_path, "Phi", intermediate_size=256)
    config, sizes = load_model_config(tmp_path), []
    for shard in (Shard(), Shard(0, 2)):
        weights = start_weights(config, torch.device("meta"))
        build_model(weights, config, shard)
        sizes.append(weights.num_bytes // 2)
    assert sizes[0] - sizes[1] == 2 * 128 * (96 + 1 + 96)


@pytest.mark.parametrize("family", ["phi", "gemma3"])
def test_graphs_freeze_nothing_of_transformers_layers(tmp_path, monkeypatch, family):
    reference = save_model(tmp_path, family)
    simulate_graphs(monkeypatch)
    engine = Offline(tmp_path, cuda_graph_bs=(2, 8, 64), max_running_requests=4)
    before = Graph.num_replays

    replies = engine.generate(random_prompts([1, 9, 40]), greedy(12))

    assert Graph.num_replays > before
    assert max(worst_error(reference, reply) for reply in replies) < 2e-4


@pytest.mark.parametrize(("fields", "waits"), [({}, False), (scaled(rope_type="dynamic"), True)])
def test_the_trial_finds_a_wait_for_the_device(tmp_path, monkeypatch, fields, waits):
    """Here a tensor that is asked for its truth raises, as torch's debug mode has it on a GPU."""

    def set_mode(mode, ask=torch.Tensor.__bool__):
        refuse = Mock(side_effect=RuntimeError("called a synchronizing CUDA operation"))
        monkeypatch.setattr(torch.Tensor, "__bool__", refuse if mode == "error" else ask)

    save_model(tmp_path, "phi", **fields)
    config = load_model_config(tmp_path)
    model = build_model(start_weights(config, CPU), config, Shard())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", set_mode)

    assert waits_for_gpu(model._halves, model._heads, Shard(), CPU) == waits
    assert torch.ones(())


def test_gpt2_without_a_prefix_loads_and_loads_again(tmp_path):
    config = transformers.GPT2Config(**SMALL, architectures=["GPT2LMHeadModel"])
    models = [transformers.GPT2LMHeadModel(config).eval() for _ in range(2)]
    for index, model in enumerate(models):
        model.transformer.save_pretrained(tmp_path / str(index))
    overrides = {"architectures": ["GPT2LMHeadModel"]}
    engine = Offline(tmp_path / "0", json_model_override_args=overrides)

    (before,) = engine.generate(random_prompts([9]), greedy(4))
    assert engine.runner.load_weights(tmp_path / "1") is None
    (after,) = engine.generate(random_prompts([9], seed=1), greedy(4))

    assert max(map(worst_error, models, (before, after))) < 2e-4 < worst_error(models[0], after)


def test_remote_code_runs_only_if_trusted(tmp_path):
    reference = save_model(tmp_path, "phi")
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields |= {"model_type": "own", "architectures": ["OwnForCausalLM"]}
    fields["auto_map"] = {
        "AutoConfig": "own.OwnConfig",
        "AutoModelForCausalLM": "own.OwnForCausalLM",
    }
    (tmp_path / "config.json").write_text(json.dumps(fields))

    with pytest.raises(ModelError, match="pass --trust-remote-code"):
        Offline(tmp_path)
    (reply,) = Offline(tmp_path, trust_remote_code=True).generate(random_prompts([9]), greedy(4))

    assert worst_error(reference, reply) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_trained_gpt2(num_ranks):
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode("Monday, Tuesday, " * 9)
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    flags = (
        "--model",
        folder,
        "--device=cpu",
        "--chunked-prefill-size=16",
        "--max-total-tokens=1024",
    )

    with Server(*flags, num_ranks=num_ranks) as server:
        replies = [server.fetch("/v1/completions", body | {"return_token_ids": True}) for _ in "ab"]

    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    for (choice,) in (reply["choices"] for reply in replies):
        expected = reference_logprobs(reference, prompt, choice["token_ids"]).max(dim=1)
        assert choice["token_ids"] == expected.indices.tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(
            expected.values.tolist(), abs=1e-3
        )


class ClampedNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden.clamp(-6e4, 6e4))


class WideningNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden).float()


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (LlamaRMSNorm, True),
        (Gemma3RMSNorm, True),
        (CohereLayerNorm, False),
        (ClampedNorm, False),
        (WideningNorm, False),
        (partial(torch.nn.LayerNorm, bias=False), False),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_rms_norms_are_fused(make, is_fused, dtype):
    torch.manual_seed(0)
    norm, hidden = make(64).bfloat16().requires_grad_(False), torch.randn(5, 64, dtype=dtype)
    if isinstance(norm, torch.nn.LayerNorm):  # which takes no other dtype
        norm.to(dtype)
    norm.weight.normal_(std=0.1)
    expected = norm(hidden)

    fuse_norms(norm)

    assert ("forward" in vars(norm)) == is_fused
    torch.testing.assert_close(norm(hidden), expected)


def test_a_served_model_has_its_norms_fused(tmp_path, monkeypatch):
    reference, prompts = save_model(tmp_path, "gemma3"), random_prompts([9])
    engine = Offline(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Gemma3RMSNorm, "forward", Mock(side_effect=AssertionError))
        (reply,) = engine.generate(prompts, greedy(4))
    assert worst_error(reference, reply) < 2e-4


def test_a_request_may_outgrow_a_drafts_table_of_positions(tmp_path, random_widths):
    reference = save_model(tmp_path / "model", "phi")
    config = transformers.GPT2Config(**SMALL | {"max_position_embeddings": 64})
    transformers.GPT2LMHeadModel(config).save_pretrained(draft := tmp_path / "draft")
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}

    (reply,) = Offline(tmp_path / "model", **options).generate(random_prompts([100]), greedy(8))

    assert worst_error(reference, reply) < 2e-4
