import sys

import pytest

from tests.models import save_model
from tests.offline import Offline, greedy
from tools import loading


def run(folder, monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["loading", f"--model={folder}", "--device=cpu", *flags])
    loading.main()


def test_random_weights_are_written_and_timed(tmp_path, monkeypatch, capsys):
    save_model(tmp_path, "qwen2")
    for path in tmp_path.glob("*.safetensors*"):
        path.unlink()
    run(tmp_path, monkeypatch, "--load-format=dummy")
    assert "load, from disk" in capsys.readouterr().out
    (reply,) = Offline(tmp_path).generate([[1, 2, 3]], [greedy(2)])
    assert len(reply.tokens) == 2


def test_a_real_checkpoint_is_never_replaced(tmp_path, monkeypatch):
    save_model(tmp_path, "qwen2")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run(tmp_path, monkeypatch, "--load-format=dummy")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("flags", "cause"), [([], "neither a folder"), (["--tp=2"], "one rank")])
def test_a_mistake_gets_a_message(tmp_path, monkeypatch, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        run(tmp_path / "missing", monkeypatch, *flags)
