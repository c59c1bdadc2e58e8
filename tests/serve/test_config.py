import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from serve.config import Config, flag_of, parse_config, public_settings

ROOT = Path(__file__).parents[2]


def test_a_command_line_from_sglang():
    line = "--model-path Qwen/Qwen2.5-Coder-7B-Instruct --port 10086 --tp 8 --enable-mixed-chunk"
    line += " --schedule-conservativeness 0.3 --mem-fraction-static 0.8 --cuda-graph-bs 1 2 4"
    assert parse_config(line.split()) == Config(
        model_path="Qwen/Qwen2.5-Coder-7B-Instruct",
        port=10086,
        tp_size=8,
        schedule_conservativeness=0.3,
        mem_fraction_static=0.8,
        cuda_graph_bs=(1, 2, 4),
    )


def test_both_generations_of_names_mean_the_same():
    old = "--disable-cuda-graph --cuda-graph-bs 8 --cuda-graph-max-bs 8"
    new = "--disable-decode-cuda-graph --cuda-graph-bs-decode 8 --cuda-graph-max-bs-decode 8"
    assert parse_config(old.split()) == parse_config(new.split()) != Config()


@pytest.mark.parametrize(
    "line",
    [
        "--port 65536",
        "--tp 0",
        "--page-size 24",
        "--chunked-prefill-size 0",
        "--mem-fraction-static nan",
        "--watchdog-timeout inf",
        "--cuda-graph-bs 1 -2",
        "--json-model-override-args [1]",
        "--speculative-algorithm MAGIC",
        "--lora-paths adapter",
    ],
)
def test_a_mistake_names_its_flag(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_config(line.split())
    assert line.split()[0] in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize(
    ("option", "variable"),
    [
        ("api_key", "LOCKSTEP_API_KEY"),
        ("admin_api_key", "LOCKSTEP_ADMIN_API_KEY"),
        ("admin_api_key", "SGLANG_ADMIN_API_KEY"),
    ],
)
def test_a_key_comes_from_a_flag_or_a_variable_and_is_never_shown(monkeypatch, option, variable):
    monkeypatch.setenv(variable, "secret")
    config = parse_config([])
    assert getattr(config, option) == "secret"
    assert getattr(parse_config([flag_of(option), "other"]), option) == "other"
    assert "secret" not in f"{config} {public_settings(config)}"


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "serve", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--model-path" in result.stdout
    assert "torch" not in result.stderr


def test_every_option_is_documented():
    documented = set(re.findall(r"`(--[\w-]+)", (ROOT / "docs/options.md").read_text()))
    assert {flag_of(option.name) for option in fields(Config)} <= documented
