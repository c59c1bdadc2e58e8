"""The sbatch scripts under a real Slurm."""

import json
import os
import stat
import time

import psutil
import pytest

from launch.status import read_status
from tests.end_to_end.cluster import IS_INSTALLED, private_cluster
from tests.end_to_end.server import ROOT, Client, free_port, wait_until
from tests.end_to_end.streams import completion, open_stream
from tools.bench.shape import write_shape

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_INSTALLED, reason="needs Slurm")]

START_S = 180
TORCHRUN_LIMIT_S = 30


class Job:
    def __init__(self, cluster, job_id, parent):
        self.id, self.folder = job_id, parent / f"lockstep-{job_id}"
        self._cluster, self._log_path = cluster, parent / f"{job_id}.log"

    @property
    def log(self):
        return self._log_path.read_text() if self._log_path.exists() else ""

    @property
    def key(self):
        return (self.folder / "api-key").read_text().strip()

    @property
    def is_over(self):
        state = self._cluster.describe(self.id)["JobState"]
        return state not in ("PENDING", "RUNNING", "COMPLETING")

    def connect(self, suffix=""):
        endpoint = self.folder / f"endpoint{suffix}"
        wait_until(lambda: endpoint.exists() or self.is_over, START_S)
        client = Client(endpoint.read_text().strip(), self.key)
        assert client.health()[0] == 200
        return client

    def leader(self, suffix=""):
        return psutil.Process(read_status(self.folder / f"status{suffix}").pid)

    def crash(self, suffix=""):
        self.leader(suffix).kill()
        wait_until(lambda: not (self.folder / f"endpoint{suffix}").exists(), 30)

    def drain(self):
        self._cluster.run("scancel", "--signal=TERM", self.id)

    def wait_for_end(self, timeout_s=60):
        """Slurm's state of the job, and its exit code."""
        wait_until(lambda: self.is_over, timeout_s)
        assert not list(self.folder.glob("endpoint*"))
        facts = self._cluster.describe(self.id)
        return facts["JobState"], facts["ExitCode"]


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as cluster:
        yield cluster


@pytest.fixture
def submit(cluster, tmp_path):
    jobs = []
    write_shape("qwen3-0.6b", tmp_path / "a model")
    usual = ["--model", tmp_path / "a model", "--load-format=dummy", "--device=cpu"]
    usual += ["--module=tests.end_to_end.faulty", "--host=127.0.0.1", "--job-dir", tmp_path]

    def start(script, option, *flags):
        sbatch = ["sbatch", "--parsable", f"--output={tmp_path}/%j.log", *option.split()]
        sbatch += [f"--export=ALL,FAULTS={tmp_path}", ROOT / f"launch/{script}.sbatch"]
        jobs.append(Job(cluster, cluster.run(*sbatch, *usual, *flags), tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        if not job.is_over:
            cluster.run("scancel", "--signal=KILL", "--full", job.id)
            wait_until(lambda job=job: job.is_over, START_S)
        print(job.log)


def assert_drains_whole(job, stop):
    """A stream of 90 s outlives the stop by longer than torchrun would allow."""
    client = job.connect()
    stream = open_stream(client, 90)
    stop()
    wait_until(lambda: client.health()[1]["state"] == "draining", 55)
    start_s = time.monotonic()
    assert client.request("/v1/completions", completion()).status == 503
    assert stream.result(150) == "whole"
    assert time.monotonic() - start_s > TORCHRUN_LIMIT_S


def test_one_node_serves_behind_a_private_key_and_drains_before_its_time_limit(cluster, submit):
    name = """it's "a  name" $HOME *"""
    job = submit("one_node", "--gpus-per-node=2 --time=60", "--served-model-name", name)
    client = job.connect()
    info = client.fetch("/server_info")
    assert (info["served_model_name"], info["tp_size"]) == (name, 2)
    assert Client(client.url).request("/v1/models").status == 401
    assert stat.S_IMODE((job.folder / "api-key").stat().st_mode) == 0o600
    for process in (job.leader(), *job.leader().parents()[:2]):
        assert job.key not in " ".join(process.cmdline())

    assert_drains_whole(
        job, lambda: cluster.run("scontrol", "update", f"job={job.id}", "TimeLimit=3")
    )
    assert job.wait_for_end() == ("COMPLETED", "0:0")
    assert job.key not in job.log + json.dumps(info)
    assert "Traceback" not in job.log


def test_several_nodes_restart_together_and_drain_on_scancel(cluster, submit):
    job = submit("several_nodes", "--gpus-per-node=1")
    url = job.connect().url
    job.crash()
    client = job.connect()
    assert (client.url, client.fetch("/server_info")["tp_size"]) == (url, 2)
    assert job.log.count("Restart 1 of 3") == 2

    assert_drains_whole(job, lambda: cluster.run("scancel", job.id))
    assert job.wait_for_end()[0] == "CANCELLED"
    assert read_status(job.folder / "status").state == "stopped"
    assert "Restart 2" not in job.log


def test_preemption_drains(cluster, submit):
    job = submit("one_node", "--gpus-per-node=1 --nodelist=node1")
    urgent = ["--partition=urgent", "--nodelist=node1", "--exclusive", f"--output={os.devnull}"]
    assert_drains_whole(job, lambda: cluster.run("sbatch", *urgent, "--wrap=true"))
    assert job.wait_for_end()[1] == "0:0"


def test_replicas_have_their_own_gpus_ports_and_restarts(submit):
    port = free_port()
    job = submit("replicas", "--ntasks=2 --nodes=1", "--port", port, "--max-restarts=1")
    first, second = job.connect("-0"), job.connect("-1")
    assert [client.fetch("/server_info")["port"] for client in (first, second)] == [port, port + 1]
    gpus = [job.leader(suffix).environ()["CUDA_VISIBLE_DEVICES"] for suffix in ("-0", "-1")]
    assert sorted(gpus) == ["0", "1"]

    job.crash("-1")
    assert job.connect("-1").request("/v1/completions", completion()).status == 200
    job.crash("-1")
    wait_until(lambda: "will not be restarted" in job.log)
    assert open_stream(first, 3).result() == "whole"
    job.drain()
    assert job.wait_for_end() == ("FAILED", "1:0")
    assert read_status(job.folder / "status-0").state == "stopped"


@pytest.mark.parametrize(("script", "num_gpus"), [("one_node", 2), ("several_nodes", 1)])
def test_a_job_fails_once_its_restarts_are_used_up(submit, script, num_gpus):
    job = submit(script, f"--gpus-per-node={num_gpus}", "--max-restarts=1")
    for _ in range(2):
        job.connect()
        job.crash()
    assert job.wait_for_end() == ("FAILED", "1:0")


def test_several_nodes_stop_cleanly_while_they_start(submit):
    job = submit("several_nodes", "--gpus-per-node=1")
    wait_until((job.folder / "api-key").exists, START_S)
    time.sleep(2)  # the other node's task has started too
    job.drain()
    assert job.wait_for_end() == ("COMPLETED", "0:0")
    assert "Restart" not in job.log
