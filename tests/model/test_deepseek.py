"""What DeepSeek-V3 has beyond the checks that every family gets."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from model.build import build_model, find_geometry, start_weights
from model.config_file import load_model_config
from model.sharding import Shard
from ops.attention import latent
from serve.text.tokenizer import load_tokenizer
from tests.end_to_end.server import ROOT
from tests.models import save_model, worst_error
from tests.offline import Offline, greedy, random_prompts

PUBLISHED = json.loads((ROOT / "tools/bench/shapes/deepseek-v3.json").read_text())
AUTO_MAP = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}


@pytest.mark.parametrize("architecture", ["DeepseekV3ForCausalLM", "DeepseekV3ForCausalLMNextN"])
def test_the_published_config_is_understood(tmp_path, architecture):
    fields = PUBLISHED | {"architectures": [architecture], "auto_map": AUTO_MAP}
    (tmp_path / "config.json").write_text(json.dumps(fields))

    config = load_model_config(tmp_path, trust_remote_code=True)

    geometry = find_geometry(config, Shard(0, 8), page_size=16, max_width=4)
    assert (geometry.num_heads, geometry.slot_bytes, config.max_length) == (16, 1152, 163840)
    assert geometry.scale == pytest.approx(0.135234, abs=1e-6)
    assert config.variant.mixture.layers == set(range(3, 61))


def test_a_rank_of_eight_holds_what_the_manual_says(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    config = load_model_config(tmp_path)
    weights = start_weights(config, torch.device("meta"))
    build_model(weights, config, Shard(0, 8))
    assert weights.num_bytes / 2**30 == pytest.approx(79.4, abs=0.05)


def test_neither_remote_code_nor_the_draft_layer_is_touched(tmp_path):
    reference = save_model(tmp_path, "deepseek")
    fields = json.loads((tmp_path / "config.json").read_text()) | {"auto_map": AUTO_MAP}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    for name in ("configuration_deepseek", "modeling_deepseek"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('remote code was run')")
    tensors = {"model.layers.2.input_layernorm.weight": torch.full((96,), torch.nan)}
    for path in tmp_path.glob("*.safetensors"):
        tensors |= load_file(path)
    save_file(tensors, tmp_path / "model.safetensors")

    (reply,) = Offline(tmp_path, trust_remote_code=True).generate(random_prompts([9]), greedy(4))

    assert worst_error(reference, reply) < 2e-4
    for path in tmp_path.glob("*.py"):
        path.unlink()
    assert load_tokenizer(tmp_path, trust_remote_code=True).encode("w7") == [7]


def test_long_chunks_expand_a_cached_prefix_in_blocks(tmp_path, monkeypatch):
    reference, expanded, expand = save_model(tmp_path, "deepseek"), [], latent._expand
    for name, value in {"MIN_WIDTH": 20, "MIN_PAIRS": 0, "BLOCK_KEYS": 6 * 70}.items():
        monkeypatch.setattr(latent, name, value)
    engine = Offline(tmp_path, chunked_prefill_size=64)
    monkeypatch.setattr(latent, "_expand", lambda x, up: expanded.append(len(x)) or expand(x, up))
    (prefix,) = random_prompts([200], seed=1)

    replies = engine.generate(random_prompts([3]) + random_prompts([5, 90], 320, prefix), greedy(9))

    assert max(worst_error(reference, reply) for reply in replies) < 2e-4
    assert (max(expanded), replies[2].num_cached_tokens) == (70, 192)
