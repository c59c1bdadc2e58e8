import os
import subprocess
import sys

import pytest

from tests.end_to_end.server import ROOT, TORCHRUN, free_port, wait_until


@pytest.mark.parametrize(
    ("state", "exit_code", "expected"),
    [("stopped", 1, 0), ("failed", 1, 1), ("ready", 0, 1), (None, 0, 0), (None, 3, 1)],
)
def test_the_mark_of_rank_0_decides_the_exit_status(state, exit_code, expected, tmp_path):
    status = tmp_path / "status"
    status.write_text("stopped 0 from-an-earlier-run")
    mark = f'echo {state} $$ url > "$LOCKSTEP_STATUS_FILE"; ' if state else ""
    command = [sys.executable, "-m", "launch.supervise", "sh", "-c", f"{mark}exit {exit_code}"]
    env = os.environ | {"LOCKSTEP_STATUS_FILE": str(status)}
    assert subprocess.run(command, cwd=ROOT, env=env, check=False).returncode == expected


def test_on_a_node_without_rank_0_the_drain_goes_to_another_rank(tmp_path):
    rank = f"trap 'touch {tmp_path}/drained; exit' USR1; touch {tmp_path}/up; "
    rank += "for _ in $(seq 200); do sleep 0.05; done"
    launcher = ["sh", "-c", 'TORCHELASTIC_RUN_ID=0 sh -c "$0"; exit', rank]
    with subprocess.Popen([sys.executable, "-m", "launch.supervise", *launcher], cwd=ROOT) as job:
        wait_until((tmp_path / "up").exists)
        job.terminate()
    assert job.returncode == 0
    assert (tmp_path / "drained").exists()


def test_a_server_that_restarts_during_a_stop_is_drained_too(tmp_path):
    mark = "echo $1 $$ url > $LOCKSTEP_STATUS_FILE.new; mv $LOCKSTEP_STATUS_FILE{.new,}"
    rank = f"mark() {{ {mark}; }}; trap 'mark stopped; exit' USR1; mark ready; "
    rank += "for _ in $(seq $0); do sleep 0.05; done"
    launcher = [
        "bash",
        "-c",
        f'bash -c "$0" 0; touch {tmp_path}/crashed; sleep 1; bash -c "$0" 200',
    ]
    command = [sys.executable, "-m", "launch.supervise", *launcher, rank]
    with subprocess.Popen(command, cwd=ROOT) as job:
        wait_until((tmp_path / "crashed").exists)
        job.terminate()
    assert job.returncode == 0


@pytest.mark.parametrize(("flag", "expected"), [("--port=0", 0), ("--batch-input=a", 1)])
def test_a_stop_before_any_rank_has_started_fails_only_a_batch_job(flag, expected, tmp_path):
    launcher = ["sh", "-c", f"touch {tmp_path}/up; exec sleep 10", flag]
    with subprocess.Popen([sys.executable, "-m", "launch.supervise", *launcher], cwd=ROOT) as job:
        wait_until((tmp_path / "up").exists)
        job.terminate()
    assert job.returncode == expected


@pytest.mark.parametrize(
    "options",
    [
        "--node-rank=0 --master-addr=127.0.0.1 --master-port={} --rdzv-conf=timeout=1",
        pytest.param(
            "--node-rank=1 --master-addr=127.0.0.1 --master-port={} --rdzv-conf=timeout=1",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{} --rdzv-conf=join_timeout=1",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_last_line_names_a_node_that_never_came(options):
    launcher = [*TORCHRUN, "--nnodes=2", *options.format(free_port()).split(), "-m", "serve"]
    command = [sys.executable, "-m", "launch.supervise", *launcher]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=False)
    assert job.returncode == 1
    assert "ERROR A declared node never came" in job.stderr.splitlines()[-1]
