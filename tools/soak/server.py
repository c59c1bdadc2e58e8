"""A server of the soak's own."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path

from launch.status import STATUS_VARIABLE, read_status
from launch.world import torchrun_command

ROOT = Path(__file__).resolve().parents[2]
# A pool of two full contexts, with no room kept for output, so that requests are preempted.
CRAMPED = ("--max-total-tokens=4096", "--schedule-conservativeness=0", "--max-running-requests=64")


@contextmanager
def launch_server(
    module: str, num_ranks: int, flags: list[str], status_path: Path
) -> Iterator[tuple[str, int]]:
    """Gives its URL and its launcher's pid. It must start, and at the end stop, cleanly."""
    command = [sys.executable, "-m", "launch.supervise", *torchrun_command(num_ranks)]
    command += ["-m", module, "--port=0", "--log-level=warning", *CRAMPED, *flags]
    env = {**environ, STATUS_VARIABLE: str(status_path)}
    with subprocess.Popen(command, cwd=ROOT, env=env) as process:
        try:
            while not ((status := read_status(status_path)) and status.state == "ready"):
                if process.poll() is not None:
                    raise ChildProcessError("the server did not start")
                time.sleep(0.1)
            yield status.url, process.pid
        finally:
            process.terminate()
    if process.returncode:
        raise ChildProcessError("the server did not stop cleanly")
