"""The Slurm scripts and their task, as far as they work without Slurm."""

import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from launch import slurm
from serve.config import parse_config
from tests.end_to_end.cluster import PATH
from tests.end_to_end.server import ROOT

FLAGS = ["--served-model-name", """it's "a  name" $HOME *""", "--revision="]
CRASH = """\
import json, os, sys
with open("launches", "a") as launches:
    print(json.dumps([os.environ["LOCKSTEP_API_KEY"], sys.argv[1:]]), file=launches)
sys.exit(1)
"""


@pytest.mark.parametrize("name", ["one_node", "several_nodes", "replicas"])
def test_a_script_hands_its_flags_to_srun_intact(name, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o700)
    command = ["/bin/sh", ROOT / f"launch/{name}.sbatch", *FLAGS]
    words = subprocess.check_output(command, env={"PATH": tmp_path}, text=True).splitlines()
    assert "launch.slurm" in words
    assert words[-len(FLAGS) :] == FLAGS


def test_a_crashing_replica_is_restarted_with_the_same_flags_and_key_and_then_fails(tmp_path):
    (tmp_path / "crash.py").write_text(CRASH)
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    env |= {"PATH": PATH, "PYTHONPATH": ROOT, "LOCKSTEP_API_KEY": "", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "launch.slurm", "--replicas", "--module=crash", *FLAGS]
    command += ["--max-restarts=1", "--port=4000"]
    task = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    key = (tmp_path / "lockstep-7/api-key").read_text().strip()
    launches = list(map(json.loads, (tmp_path / "launches").read_text().splitlines()))
    assert launches == [[key, ["--port=4001", *slurm.DEFAULT_FLAGS, *FLAGS]]] * 2
    assert task.returncode == 1
    assert key not in task.stdout + task.stderr


def test_a_config_file_beats_the_defaults_and_loses_to_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    path = tmp_path / "options.yaml"
    text = "{host: 127.0.0.1, port: 31000, drain_timeout: 9, api-key: secret, "
    path.write_text(text + "batch-input: in.jsonl, batch-output: out.jsonl}")
    options, flags = slurm._parse(["--config", str(path), "--drain-timeout=600"])
    config = parse_config([*slurm.DEFAULT_FLAGS, *slurm._share_batch(flags, 1)])
    assert (options.port, config.host, config.drain_timeout) == (31000, "127.0.0.1", 600)
    assert (config.batch_output, config.batch_shard) == ("out-1.jsonl", (1, 2))
    assert "secret" not in str(flags)


def test_tasks_that_start_together_share_one_private_key(tmp_path):
    path = tmp_path / "api-key"
    with ThreadPoolExecutor(8) as tasks:
        (key,) = set(tasks.map(slurm._share_key, [path] * 8))
    assert len(key) > 40
    assert list(tmp_path.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_key_on_the_command_line_is_refused(capsys):
    with pytest.raises(SystemExit):
        slurm._parse(["--api-key", "open-sesame"])
    message = capsys.readouterr().err
    assert "set $LOCKSTEP_API_KEY" in message
    assert "open-sesame" not in message


def test_the_endpoint_is_published_only_once_healthy_and_until_the_drain(tmp_path, monkeypatch):
    path, status = tmp_path / "endpoint", tmp_path / "status"
    endpoint = slurm.Endpoint(path, status)

    def published(state, is_healthy):
        status.write_text(f"{state} 1 http://node:1")
        monkeypatch.setattr(slurm, "_is_healthy", lambda url: is_healthy)
        endpoint.update()
        return path.read_text() if path.exists() else None

    assert published("ready", False) is None
    assert published("ready", True) == "http://node:1\n"
    assert published("draining", False) is None
