"""Fields of config.json that Transformers reads in another way than we must, or not at all."""

import json

import pytest
import torch

from model.config import read_sizes
from model.config_file import load_model_config
from model.errors import ModelError
from model.families import FAMILIES, Family
from model.families.generic.skeleton import build_skeleton
from model.layers.rope import rotation_table
from model.variant import Variant
from tests.models import DEEPSEEK, SMALL
from tests.quantized import compressed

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


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("Llama", "mistral"), ("Llama", "qwen2"), ("Llama", "granite"), ("Mistral", "llama")],
)
def test_a_model_type_that_belies_the_architecture_is_refused(load, name, model_type):
    with pytest.raises(ModelError, match=f"{name}ForCausalLM.*model_type '{model_type}'"):
        load(name, model_type)


@pytest.mark.parametrize(
    ("name", "model_type", "fields", "window"),
    [
        ("Mistral", "ministral", {}, 24),
        ("Mistral", "llama", {}, 24),
        ("Llama", "mistral", {"attention_bias": False, "mlp_bias": False}, 24),
        ("Llama", "llama", {}, 0),
        ("Llama", "unheard_of", {}, 0),
        ("DeepseekV3", "kimi_k2", DEEPSEEK, 0),
    ],
)
def test_a_model_type_that_fits_the_architecture_is_served(load, name, model_type, fields, window):
    assert load(name, model_type, sliding_window=24, **fields).windows == (window, window)


def test_attention_that_is_not_causal_is_refused(load):
    with pytest.raises(ModelError, match="is_causal"):
        load("Llama", "llama", is_causal=False)


@pytest.mark.parametrize(
    ("overrides", "windows"),
    [
        ({"sliding_window": 8}, (0, 8, 0)),
        ({"sliding_window": None}, (0, 0, 0)),
        ({"num_hidden_layers": 2}, (0, 24)),
    ],
)
def test_an_override_keeps_the_layer_types(load, overrides, windows):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    fields = {"num_hidden_layers": 3, "sliding_window": 24, "layer_types": kinds}
    assert load("Mistral", "mistral", overrides, **fields).windows == windows


def test_an_override_can_give_a_window_to_a_model_without_one(load):
    fields = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": None}
    fields["layer_types"] = ["full_attention"] * 2
    assert load("Qwen2", "qwen2", {"sliding_window": 8}, **fields).windows == (0, 8)


def test_other_decoders_refuse_a_compression_config(load):
    with pytest.raises(ModelError, match="not supported for PhiForCausalLM"):
        load("Phi", "phi", compression_config=compressed("channel"))


@pytest.mark.parametrize(("name", "num_pairs"), [("Gemma2", 8), ("Glm4", 4), ("Olmo", 8)])
def test_a_family_need_not_have_llamas_config(load, monkeypatch, name, num_pairs):
    """They differ in the activation, the part that rotates and the norms."""

    def read_layers(source, variant):
        return read_sizes(source, variant) | {"norm_eps": 1e-5}

    family = Family(name.lower(), lambda _: Variant(), object, read_layers)
    monkeypatch.setitem(FAMILIES, f"{name}ForCausalLM", family)
    config = load(name, name.lower(), head_dim=16, pad_token_id=0)
    assert rotation_table(config, CPU).shape == (512, 2, num_pairs)
