import fnmatch

import pytest
from huggingface_hub import constants

from launch.errors import LaunchError
from serve.config import Config
from serve.download import find_folders, fingerprint


def test_dummy_weights_are_not_downloaded_and_the_cache_serves_offline(tmp_path, monkeypatch):
    config = Config(load_format="dummy", download_dir=str(tmp_path))
    folders = find_folders(config, may_download=True)
    names = {path.name for path in folders.model.iterdir()}
    assert folders.model.is_relative_to(tmp_path)
    assert {"config.json", "tokenizer.json"} <= names
    assert not names & {"model.safetensors", "README.md", "onnx"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_folders(config, may_download=True) == folders


@pytest.mark.parametrize(
    ("name", "message"),
    [("/no/such/folder", "neither a folder nor a Hub id"), ("a/b", "Unset HF_HUB_OFFLINE")],
)
def test_a_model_that_cannot_be_found(name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LaunchError, match=f"^{name} .*{message}"):
        find_folders(Config(model_path=name, download_dir=str(tmp_path)), may_download=True)


def test_the_tokenizer_may_be_elsewhere(tmp_path):
    config = Config(model_path=str(tmp_path), tokenizer_path=str(tmp_path.parent))
    assert find_folders(config, may_download=False) == (tmp_path, tmp_path.parent)


def test_weights_of_one_size_have_different_fingerprints(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(100_000))
    before = fingerprint([path])
    path.write_bytes(bytes(99_999) + b"\x01")
    assert fingerprint([path]) != before


@pytest.mark.parametrize(
    ("load_format", "offered", "fetched"),
    [
        ("auto", ["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        ("auto", ["pytorch_model.bin", "training_args.bin"], ["pytorch_model.bin"]),
        ("safetensors", ["pytorch_model.bin"], []),
        ("dummy", ["pytorch_model.bin"], []),
    ],
)
def test_pickles_are_the_last_resort(load_format, offered, fetched, tmp_path, monkeypatch):
    def snapshot(name, allow_patterns, **_):
        for pattern in allow_patterns:
            for file in fnmatch.filter(offered, pattern):
                (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("serve.download.snapshot_download", snapshot)
    find_folders(Config(model_path="a/b", load_format=load_format), may_download=True)
    assert [path.name for path in tmp_path.iterdir()] == fetched
