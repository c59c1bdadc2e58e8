"""Fields of config.json that Transformers reads in another way than we must, or not at all."""

import json

import pytest
import torch

from model.config import load_model_config
from model.families.generic.skeleton import build_skeleton
from model.layers.rope import rotation_table
from tests.models import DEEPSEEK, SMALL

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SCALINGS = [None, YARN, {"rope_type": "dynamic", "factor": 2.0}]


@pytest.fixture
def load(tmp_path):
    def load(name, model_type, overrides=None, **fields):
        names = {"architectures": [f"{name}ForCausalLM"], "model_type": model_type}
        (tmp_path / "config.json").write_text(json.dumps(SMALL | names | fields))
        return load_model_config(tmp_path, overrides=overrides)

    return load


@pytest.mark.parametrize(("more", "gain"), [({}, 1), ({"attention_factor": 1.5}, 1.5)])
def test_attn_factor_scales_the_gain_that_yarn_derives(load, more, gain):
    """DeepSeek-R1-0528-Qwen3-8B's cancels it."""
    rope = YARN | {"attn_factor": 0.8782488562869419} | more
    own, generic = (load(name, name.lower(), rope_scaling=rope) for name in ("Mixtral", "Phi"))
    assert rotation_table(own, CPU)[0, 0, 0] == pytest.approx(gain)
    model = build_skeleton(generic.source, torch.float32, CPU).model
    assert model.rotary_emb.attention_scaling == pytest.approx(gain)


@pytest.mark.parametrize("rope", SCALINGS)
def test_mixtral_rotates_as_mistral_does(load, rope):
    overrides = {"rope_scaling": rope, "rope_theta": 1e6}
    configs = (load(name, name.lower(), overrides) for name in ("Mixtral", "Mistral"))
    assert torch.equal(*(rotation_table(config, CPU) for config in configs))


@pytest.mark.parametrize("rope", SCALINGS)
def test_deepseek_rotates_its_rotary_part_whatever_head_dim_says(load, rope):
    fields = DEEPSEEK | {"rope_scaling": rope}
    configs = (load("DeepseekV3", "deepseek_v3", **fields, **own) for own in ({}, {"head_dim": 24}))
    assert torch.equal(*(rotation_table(config, CPU) for config in configs))
