import fnmatch
import socket
from functools import partial

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from launch.errors import LaunchError
from launch.world import World
from model.errors import ModelError
from serve.config import Config
from serve.download import find_folders, fingerprint
from serve.source import open_source
from tests.hub import serve_hub
from tests.models import save_model


@pytest.fixture
def use_hub(monkeypatch):
    def use(url):
        download = partial(snapshot_download, endpoint=url, token=False)
        monkeypatch.setattr("serve.download.snapshot_download", download)

    return use


@pytest.fixture
def hub(tmp_path, monkeypatch, use_hub):
    monkeypatch.chdir(tmp_path)
    model, gguf = tmp_path / "model", tmp_path / "gguf"
    save_model(model, "llama")
    gguf.mkdir()
    (gguf / "q4.gguf").write_bytes(b"GGUF")
    with serve_hub({"a/model": model, "gated/model": model, "a/gguf": gguf}) as hub:
        use_hub(hub.url)
        yield hub


def open_model(name, download_dir="cache", **options):
    return open_source(Config(model_path=name, download_dir=download_dir, **options), World())


def test_a_timeout_of_years_does_not_fail_the_download(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert any(open_model("a/model").folders.model.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a/modle", {}, "nor a model on the Hub"),
        ("gated/model", {}, "is gated. Accept its terms"),
        ("a/model", {"revision": "v2"}, "has no revision v2"),
        ("a/model", {"download_dir": "gguf/q4.gguf"}, "another --download-dir"),
        ("a/gguf", {}, "has no config.json.* GGUF"),
        ("gguf", {}, "has no config.json.* GGUF"),
        ("gguf/q4.gguf", {}, "is a file.* GGUF"),
    ],
)
def test_a_mistake_in_naming_the_model_has_its_remedy(hub, name, options, message):
    with pytest.raises(LaunchError, match=f"^{name} .*{message}"):
        open_model(name, **options)


def test_a_model_that_cannot_be_served_is_refused_before_its_weights_come(hub):
    with pytest.raises(ModelError, match="--context-length"):
        open_model("a/model", context_length=10**9)
    assert hub.downloads.keys() == {"config.json", "generation_config.json"}


def test_without_a_network_only_the_cache_serves(hub, use_hub):
    folders = open_model("a/model").folders
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert open_model("a/model").folders == folders
        with pytest.raises(LaunchError, match=r"refused\. Check the name, the network"):
            open_model("a/model", download_dir="empty")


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


def test_only_chat_templates_come_from_subfolders(tmp_path, monkeypatch):
    wanted = ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]
    others = ["consolidated.safetensors", "fp8/model.safetensors", "tokenizer/vocab.json", "a/b.py"]
    fetched = set()

    def snapshot(name, allow_patterns, ignore_patterns, **_):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.update(filter_repo_objects(wanted + others, **patterns))
        return tmp_path

    monkeypatch.setattr("serve.download.snapshot_download", snapshot)
    find_folders(Config(model_path="a/b", trust_remote_code=True), may_download=True)
    assert fetched == {*wanted}
