"""What `srun` runs for the sbatch scripts: one torchrun, started again after a crash.

Other flags go to the server. Its endpoint and API key are written to the job's folder.
"""

import argparse
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launch.config_file import find_filed
from launch.process import API_KEY_VARIABLE, start_logging
from launch.status import read_status, write_at_once
from launch.supervise import Supervisor
from launch.world import ONE_NODE, World, escape, torchrun_command

logger = logging.getLogger("launch.slurm")

DEFAULT_FLAGS = ("--host=0.0.0.0", "--drain-timeout=120")  # the scripts' --signal comes in time
# Those that this task sets or reads. On its command line, a default would beat --config's file.
LIFTED_FLAGS = (
    *("--host", "--port", "--drain-timeout"),
    *("--batch-input", "--batch-output", "--batch-shard"),
)
KEY_FLAGS = ("--ap", "--ad")  # --api-key and --admin-api-key, however they are shortened
RENDEZVOUS_PORTS = range(20000, 29500)  # below those that the kernel hands out
PORTS_PER_JOB = 19  # so that jobs with neighbouring ids do not meet
RENDEZVOUS_TIMEOUT_S = 300


class Endpoint:
    """A file that holds the server's URL, from its first good /health until it starts to stop."""

    def __init__(self, path: Path, status_path: Path) -> None:
        self._path, self._status_path = path, status_path
        self.withdraw()  # a requeued job finds its earlier files

    def update(self) -> None:
        status = read_status(self._status_path)
        if not status or status.state != "ready":
            self.withdraw()
        elif not self._path.exists() and _is_healthy(status.url):
            write_at_once(self._path, f"{status.url}\n")
            logger.info("%s is healthy; its URL is in %s", status.url, self._path)

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)


def main(arguments: Sequence[str]) -> int:
    start_logging(World(), logging.INFO)
    options, flags = _parse(arguments)
    task = int(os.environ["SLURM_PROCID"])
    if options.replicas:
        flags = _share_batch(flags, task)
    folder = _make_private_folder(options.job_dir / f"lockstep-{os.environ['SLURM_JOB_ID']}")
    # Only the first node of a server writes these; the others' names must merely be their own.
    suffix = f"-{task}" if options.replicas or task else ""
    status_path = folder / f"status{suffix}"
    # Slurm signals every process of a step, and torchrun would cut the drain short.
    supervisor = Supervisor(status_path, shielded=[signal.SIGTERM])
    endpoint = Endpoint(folder / f"endpoint{suffix}", status_path)
    if not os.environ.get(API_KEY_VARIABLE):
        os.environ[API_KEY_VARIABLE] = _share_key(folder / "api-key")
    port = options.port + int(os.environ["SLURM_LOCALID"]) if options.port else _find_free_port()
    server = ["-m", options.module, f"--port={port}", *DEFAULT_FLAGS, *escape(flags)]

    for attempt in range(options.max_restarts + 1):
        if attempt:
            logger.warning("The server failed. Restart %d of %d", attempt, options.max_restarts)
        rendezvous = ONE_NODE if options.replicas else _find_rendezvous(attempt)
        is_clean = supervisor.run(
            torchrun_command(_count_gpus(), rendezvous) + server, endpoint.update
        )
        endpoint.withdraw()
        if is_clean:
            return 0
        if supervisor.is_stopping:
            break
    logger.error("The server failed, and will not be restarted")
    return 1


def _parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("sbatch SCRIPT", description=__doc__, allow_abbrev=False)
    option = parser.add_argument
    option("--job-dir", type=Path, default=Path(), help="where to make the job's folder")
    option("--max-restarts", type=int, default=3, help="default: %(default)s")
    option("--port", type=int, help="of a node's first server (default: free ones)")
    option("--module", default="serve", help="the server's entry point (default: %(default)s)")
    option("--replicas", action="store_true", help="each task is a server of its own")
    options, flags = parser.parse_known_args([*find_filed(arguments, LIFTED_FLAGS), *arguments])
    if any(flag.startswith(KEY_FLAGS) for flag in flags):
        parser.error(f"other users can read a command line: set ${API_KEY_VARIABLE} or its like")
    if options.max_restarts < 0:
        parser.error("--max-restarts must be 0 or more")
    if "SLURM_PROCID" not in os.environ:
        parser.error("this runs only under srun: submit one of the .sbatch scripts")
    return options, flags


def _share_batch(flags: list[str], task: int) -> list[str]:
    """A replica's flags. Of a batch job, it gets a shard and an output file of its own."""
    parser = argparse.ArgumentParser("sbatch replicas.sbatch", add_help=False)
    parser.add_argument("--batch-output", type=Path)
    parser.add_argument("--batch-shard")
    batch, others = parser.parse_known_args(flags)
    if batch.batch_shard is not None:
        parser.error("leave --batch-shard out: each replica is given its own")
    if batch.batch_output is None:
        return flags
    output = batch.batch_output.with_stem(f"{batch.batch_output.stem}-{task}")
    shard = f"{task}/{os.environ['SLURM_NTASKS']}"
    return [*others, f"--batch-output={output}", f"--batch-shard={shard}"]


def _make_private_folder(path: Path) -> Path:
    path.mkdir(0o700, parents=True, exist_ok=True)
    path.chmod(0o700)  # fails on a folder that another user has put there
    return path.resolve()


def _share_key(path: Path) -> str:
    """The job's key. Every task offers one, and the first to link its file wins."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secrets.token_urlsafe(), file=draft, flush=True)
        os.link(draft.name, path)
        logger.info("The API key is in %s", path)
    return path.read_text().strip()


def _count_gpus() -> int:
    """Those that Slurm has given this task, or 1 for a task without any."""
    return len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))


def _find_rendezvous(attempt: int) -> Sequence[str]:
    """torchrun's options. Each attempt has its own port, as the last one's store may linger."""
    num_nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
    if num_nodes == 1:
        return ONE_NODE
    first_node = _scontrol("show", "hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
    (address,) = re.findall(r"NodeAddr=(\S+)", _scontrol("show", "node", first_node))
    index = int(os.environ["SLURM_JOB_ID"]) * PORTS_PER_JOB + attempt
    return [
        f"--nnodes={num_nodes}",
        f"--node-rank={os.environ['SLURM_NODEID']}",
        f"--master-addr={address}",
        f"--master-port={RENDEZVOUS_PORTS[index % len(RENDEZVOUS_PORTS)]}",
        f"--rdzv-conf=timeout={RENDEZVOUS_TIMEOUT_S}",
    ]


def _scontrol(*arguments: str) -> str:
    return subprocess.check_output(["scontrol", *arguments], text=True)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health", timeout=2):
        return True
    return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
