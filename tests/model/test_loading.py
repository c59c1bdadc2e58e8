import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model.checkpoint import Checkpoint
from model.config_file import load_model_config
from model.errors import ModelError
from model.weights import Slice, Weights
from tests.models import save_model, worst_error
from tests.offline import CPU, Offline, greedy, random_prompts


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path, "qwen2")
    return tmp_path


def shard_with(folder, name):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return folder / index["weight_map"][name]


def test_a_missing_tensor_is_named(folder):
    path = shard_with(folder, "model.layers.1.self_attn.k_proj.bias")
    tensors = load_file(path)
    del tensors["model.layers.1.self_attn.k_proj.bias"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn\.k_proj\.bias is missing"):
        Offline(folder)


@pytest.mark.parametrize("damage", ["cut", "delete"])
def test_a_damaged_shard_is_named(folder, damage):
    path = shard_with(folder, "lm_head.weight")
    path.write_bytes(path.read_bytes()[:-100]) if damage == "cut" else path.unlink()
    with pytest.raises(ModelError, match=f"{path.name}.*download it again"):
        Offline(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_model_override_args": {"architectures": ["T5Model"]}}, "T5Model is not supported"),
        (
            {"json_model_override_args": {"intermediate_size": 128}},
            "gate_proj.weight has the shape",
        ),
        ({"json_model_override_args": {"hidden_act": "gelu"}}, "'gelu' is not supported"),
        ({"json_model_override_args": {"quantization_config": {"bits": 4}}}, "quantized"),
        ({"json_model_override_args": {"rope_theta": "1e6"}}, "rope_theta is the text '1e6'"),
        ({"context_length": 513}, "--context-length 513 is above the model's 512"),
        ({"max_total_tokens": 3}, "--max-total-tokens must be at least --page-size"),
        ({"mem_fraction_static": 1e-9}, "does not fit"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(folder, options, message):
    with pytest.raises(ModelError, match=message):
        Offline(folder, **options)


def test_weights_too_large_for_the_host_are_not_even_reserved(folder, monkeypatch):
    monkeypatch.setattr("serve.runner.memory.free_host_bytes", lambda: 1000)
    with pytest.raises(ModelError, match="a rank's weights take"):
        Offline(folder)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*config\.json"):
        load_model_config(tmp_path)


def test_a_yarn_override_extends_the_context_and_keeps_theta(tmp_path):
    save_model(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    config = load_model_config(tmp_path, overrides={"rope_scaling": yarn})
    assert config.max_length == 2048
    assert config.source.rope_parameters["rope_theta"] == 777.0


@pytest.mark.parametrize(
    ("saved", "served"), [(torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)]
)
def test_the_automatic_dtype_has_sixteen_bits(tmp_path, saved, served):
    save_model(tmp_path, "llama", dtype=saved)
    assert load_model_config(tmp_path).dtype == served


def test_dummy_weights_need_no_files_and_vary(folder):
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(ModelError, match=r"neither model\.safetensors"):
        Offline(folder)
    replies = Offline(folder, load_format="dummy").generate(random_prompts([4, 5, 6]), greedy(4))
    assert len({tuple(reply.tokens) for reply in replies}) == 3


def test_an_override_replaces_only_its_own_part(tmp_path):
    save_model(tmp_path / "llama", "llama3")
    config = load_model_config(
        tmp_path / "llama", overrides={"rope_parameters": {"rope_theta": 9e5}}
    )
    assert [config.source.rope_parameters[key] for key in ("rope_type", "rope_theta")] == [
        "llama3",
        9e5,
    ]

    save_model(tmp_path / "qwen", "qwen2-windows")
    overrides = {"num_hidden_layers": 3, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    assert load_model_config(tmp_path / "qwen", overrides=overrides).windows == (0, 24, 24)
    assert overrides["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize("stored", ["the head alone", "a copy", "a trained head"])
def test_a_tied_checkpoint_is_read_as_transformers_reads_it(tmp_path, stored):
    tensors = {
        name: value.clone() for name, value in save_model(tmp_path, "llama").state_dict().items()
    }
    if stored == "the head alone":
        del tensors["model.embed_tokens.weight"]
    elif stored == "a trained head":
        tensors["lm_head.weight"][-1] += 1
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    (reply,) = Offline(tmp_path).generate(random_prompts([9]), greedy(20))

    assert worst_error(AutoModelForCausalLM.from_pretrained(tmp_path), reply) < 2e-4


def convert_to_pickles(folder, num_shards):
    tensors = {}
    for path in folder.glob("model*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    if num_shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin")
        return
    files = {name: f"pytorch_model-{i % num_shards}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("num_shards", [1, 3])
def test_pytorch_files_serve_where_there_are_no_safetensors(tmp_path, num_shards):
    reference = save_model(tmp_path, "qwen2")
    convert_to_pickles(tmp_path, num_shards)
    (reply,) = Offline(tmp_path).generate(random_prompts([9]), greedy(4))
    assert worst_error(reference, reply) < 2e-4
    with pytest.raises(ModelError, match=r"neither model\.safetensors nor an index"):
        Checkpoint(tmp_path, "safetensors")


@pytest.mark.parametrize("content", [{"a": Path("b")}, {"state": {"a": torch.ones(1)}}, [1]])
def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="something other than named tensors"):
        Checkpoint(tmp_path)


def test_a_cut_pickle_is_named(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"a": torch.ones(99)}, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"pytorch_model\.bin.*download it again"):
        Checkpoint(tmp_path)


def test_a_tensor_may_have_a_type_of_its_own(tmp_path):
    stored = {"d2t": torch.tensor([2**40, -1]), "bias": torch.tensor([1.0001, 2])}
    save_file(stored, tmp_path / "model.safetensors")
    weights, checkpoint = Weights(torch.bfloat16, CPU), Checkpoint(tmp_path)
    own = {name: weights.declare(Slice(name, (2,)), dtype=stored[name].dtype) for name in stored}
    weights.load(checkpoint, False)
    torch.testing.assert_close(own, stored, atol=0, rtol=0)
    assert checkpoint.read("d2t").equal(stored["d2t"])

    weights.declare(Slice("d2t", (2,)))
    with pytest.raises(ModelError, match=r"d2t is torch\.int64"):
        weights.check(checkpoint)


@pytest.mark.parametrize("chosen", "abc")
def test_the_index_says_which_shard_has_a_tensor(tmp_path, chosen):
    files = {name: f"{name}.safetensors" for name in "abc"}
    for name, file in files.items():
        save_file({name: torch.ones(1), "w": torch.tensor([ord(name)])}, tmp_path / file)
    index = {"weight_map": files | {"w": files[chosen]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert Checkpoint(tmp_path).read("w") == ord(chosen)


def test_a_module_in_another_format_is_named_with_its_tensors(tmp_path):
    names = "a.qweight", "a.scales", "a.b.weight"
    save_file({name: torch.ones(1) for name in names}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"a\.weight is missing.* has qweight, scales;.*quantiz"):
        Checkpoint(tmp_path).check("a.weight", (1,))
