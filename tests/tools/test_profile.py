import sys

import pytest

from serve.plan import Capacity
from tests.models import save_model
from tools import profile

CAPACITY = Capacity(num_rows=8, num_pages=64, page_size=4, max_length=32, max_chunk=8)


def test_rows_have_only_their_shared_pages_in_common():
    plan = profile.make_plan(CAPACITY, 100, profile.Shape(3, 10, shared=9))
    tables = plan.pages["page"].reshape(3, -1)
    assert [len(set(column)) for column in tables.T] == [1, 1, 3]
    assert plan.rows["shared_pages"].tolist() == [0, 2, 2]
    with pytest.raises(SystemExit, match="in 32 tokens"):
        profile.make_plan(CAPACITY, 100, profile.Shape(3, 32))


def test_a_step_is_broken_down(tmp_path, monkeypatch, capsys):
    save_model(tmp_path, "llama")
    flags = f"--model={tmp_path} --device=cpu --max-total-tokens=512 --step=2,40,8,1,32"
    monkeypatch.setattr(sys, "argv", ["profile", *flags.split()])
    monkeypatch.setattr(profile, "NUM_STEPS", 2)
    profile.main()
    summary, _, *lines = capsys.readouterr().out.strip().splitlines()
    assert summary.startswith("2 streams with 1 drafts and a chunk of 8, after 40 tokens, 32 of")
    assert len(lines) == profile.NUM_LINES
