import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from serve.request import Sampling
from tests.end_to_end.server import ROOT
from tests.offline import Offline


@pytest.mark.slow
def test_a_trained_head_is_accepted_far_more_than_an_untrained_one(tmp_path, device, random_widths):
    def train(*arguments):
        subprocess.run([sys.executable, "-m", "tools.train", *arguments], cwd=ROOT, check=True)

    def generate(**options):
        engine = Offline(model, device, **options)
        return engine.generate(prompts, Sampling(max_tokens=100, temperature=0.7, seed=0))

    def count_steps(head, num_steps):
        train("head", model, tmp_path / head, f"--num-steps={num_steps}", "--num-tokens=50000")
        replies = generate(
            speculative_algorithm="EAGLE", speculative_draft_model_path=tmp_path / head
        )
        assert [reply.tokens for reply in replies] == plain
        return sum(reply.effort.num_steps for reply in replies)

    train("model", model := tmp_path / "model", "--width=64", "--num-layers=2", "--num-steps=300")
    tokenizer, text = Tokenizer.from_file(str(model / "tokenizer.json")), Path(__file__).read_text()
    prompts = [tokenizer.encode(text[start : start + 200]).ids for start in range(0, 800, 200)]
    plain = [reply.tokens for reply in generate()]

    assert count_steps("trained", 300) < 0.6 * count_steps("untrained", 2)
