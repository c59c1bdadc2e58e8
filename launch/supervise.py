"""`python -m launch.supervise torchrun ... -m serve ...`: a parent for containers and scripts.

It turns any number of signals into one drain, which it sends past torchrun, so that torchrun's
limit of 30 s does not apply. It exits with status 0 only after a clean stop, and can be PID 1.
"""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from launch.config_file import find_filed
from launch.notices import DRAIN_SIGNAL, stop_signals
from launch.process import start_logging
from launch.status import STATUS_VARIABLE, read_status
from launch.world import World

logger = logging.getLogger("launch.supervise")

TICK_S = 0.5
BATCH_FLAG = "--batch-i"  # --batch-input, however it is shortened
ERROR_VARIABLE = "TORCHELASTIC_ERROR_FILE"  # where torchrun records an exception of its own
NODES_DID_NOT_MEET = re.compile(r"clients joined|client socket has timed out|RendezvousTimeout")


class Supervisor:
    """Takes over this process's signals. Those in `shielded` never reach a command or its ranks."""

    def __init__(self, status_path: Path, shielded: Collection[signal.Signals] = ()) -> None:
        self.is_stopping = False
        self._status_path, self._shielded = status_path, shielded
        self._signals = stop_signals() | {signal.SIGCHLD}
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)

    def run(self, command: list[str], on_tick: Callable[[], None] = lambda: None) -> bool:
        """Run the command to its end, and return whether that was a clean stop."""
        self._status_path.unlink(missing_ok=True)
        with tempfile.NamedTemporaryFile("r") as error:
            env = {ERROR_VARIABLE: error.name, **os.environ}
            env[STATUS_VARIABLE] = str(self._status_path)
            with self._start(command, env) as child:
                exit_code = self._watch(child.pid, on_tick)
            if NODES_DID_NOT_MEET.search(error.read()):
                logger.error(
                    "A declared node never came, so no rank started. Check that every node runs "
                    "with the same --nnodes and --master-addr, and can reach that address's port"
                )
        if status := read_status(self._status_path):
            return status.state == "stopped"
        # No rank got as far as loading. That is a clean stop for a server, but not for a batch job.
        return exit_code == 0 or (self.is_stopping and not _is_batch(command))

    def _start(self, command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        """In a session of its own, the command does not get a terminal's signals as well."""
        # Not posix_spawn, which in conda's Python cannot start a session.
        shield = partial(signal.pthread_sigmask, signal.SIG_SETMASK, self._shielded)
        return subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=shield)

    def _watch(self, child: int, on_tick: Callable[[], None]) -> int:
        told = None
        while (exit_code := _reap(child)) is None:
            caught = signal.sigtimedwait(self._signals, TICK_S)
            self.is_stopping |= bool(caught and caught.si_signo != signal.SIGCHLD)
            # A rank that torchrun has started anew must be told too.
            if self.is_stopping and (target := self._find_target(child, told)) != told:
                with suppress(ProcessLookupError):
                    os.kill(told := target, DRAIN_SIGNAL)
            on_tick()
        return exit_code

    def _find_target(self, child: int, told: int | None) -> int:
        """Any rank can start the job's drain. A torchrun without ranks dies of the same signal."""
        status = read_status(self._status_path)
        return status.pid if status else told or _find_rank(child) or child


def _is_batch(command: list[str]) -> bool:
    words = [*command, *find_filed(command, ["--batch-input"])]
    return any(word.startswith(BATCH_FLAG) for word in words)


def _find_rank(launcher: int) -> int | None:
    for process in psutil.Process(launcher).children(recursive=True):
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" in process.environ():
                return process.pid
    return None


def _reap(child: int) -> int | None:
    """Collect whatever has exited, as PID 1 must. The child's exit code, if it is among them."""
    pid, wait_status = os.waitpid(-1, os.WNOHANG)
    while pid not in (0, child):
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if pid else None


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    start_logging(World(), logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(os.environ.get(STATUS_VARIABLE) or Path(folder, "status"))
        sys.exit(0 if Supervisor(path).run(sys.argv[1:]) else 1)
