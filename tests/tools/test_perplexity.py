import re
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.models import save_model
from tests.offline import random_prompts
from tools import perplexity


def test_it_agrees_with_transformers(tmp_path, monkeypatch, capsys):
    reference, (tokens,) = save_model(tmp_path, "qwen2"), random_prompts([100])
    (text := tmp_path / "text").write_text("anything")
    monkeypatch.setattr(
        type(AutoTokenizer.from_pretrained(tmp_path)), "encode", lambda *_, **k: tokens
    )
    flags = f"--model={tmp_path} --text={text} --device=cpu --dtype=float32 --windows=2"
    sizes = "--window-tokens=30 --chunked-prefill-size=16 --max-total-tokens=512"
    monkeypatch.setattr(sys, "argv", ["perplexity", *flags.split(), *sizes.split()])

    perplexity.main()

    figure, count = re.findall(r"[\d.]+", capsys.readouterr().out)
    windows = torch.tensor([tokens[:30], tokens[50:80]])
    expected = reference(windows, labels=windows).loss.exp().item()
    assert (float(figure), int(count)) == (pytest.approx(expected, rel=1e-4), 58)
