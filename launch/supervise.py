"""`python -m launch.supervise torchrun ... -m serve ...`: a parent for containers and scripts.

It turns any number of signals into one drain, which it sends to rank 0 alone, so that torchrun's
limit of 30 s does not apply. It exits with status 0 only after a clean stop, and can be PID 1.
"""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from launch.notices import DRAIN_SIGNAL, stop_signals
from launch.status import STATUS_VARIABLE, read_status


def supervise(command: list[str], status_path: Path) -> int:
    """Run the command to its end, and return the status to exit with."""
    status_path.unlink(missing_ok=True)
    signals = stop_signals() | {signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    environment = {**os.environ, STATUS_VARIABLE: str(status_path)}
    # In a session of its own, the command does not get a terminal's signals as well.
    child = os.posix_spawnp(command[0], command, environment, setsid=True, setsigmask=())
    is_stopping = False
    while (exit_code := _reap(child)) is None:
        if signal.sigwait(signals) != signal.SIGCHLD and not is_stopping:
            is_stopping = True
            _stop(child, status_path)
    if status := read_status(status_path):
        return int(status.state != "stopped")
    return int(exit_code != 0 and not is_stopping)  # rank 0 is elsewhere, or never started


def _reap(child: int) -> int | None:
    """Collect whatever has exited, as PID 1 must. The child's exit code, if it is among them."""
    pid, wait_status = os.waitpid(-1, os.WNOHANG)
    while pid not in (0, child):
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
    return os.waitstatus_to_exitcode(wait_status) if pid else None


def _stop(child: int, status_path: Path) -> None:
    status = read_status(status_path)
    if status and status.state != "failed":
        with suppress(ProcessLookupError):
            os.kill(status.pid, DRAIN_SIGNAL)
            return
    os.kill(child, signal.SIGTERM)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(os.environ.get(STATUS_VARIABLE) or Path(folder, "status"))
        sys.exit(supervise(sys.argv[1:], path))
