"""What tells a rank to stop: a signal, the loss of its torchrun, or the end of its task."""

import os
import signal
import threading
import time

from msgspec import Struct

from launch.process import exit_now
from launch.world import World

DRAIN_SIGNAL = signal.SIGUSR1  # torchrun never sends it, so no SIGKILL follows
TORCHRUN_GRACE_S = 25.0  # torchrun kills its ranks 30 s after it signals them
ORPHAN_GRACE_S = 5.0
ORPHAN_LIFETIME_S = 9.0


def stop_signals() -> set[signal.Signals]:
    signals = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, DRAIN_SIGNAL}
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return signals if is_under_nohup else signals | {signal.SIGHUP}


class Notice(Struct, frozen=True):
    reason: str
    grace_s: float  # how long requests may go on
    is_failure: bool = False


class Notices:
    """Collects the reasons to stop. It needs no torch, so it is in place before that loads."""

    def __init__(self, world: World, drain_timeout_s: float) -> None:
        self._world = world
        self._drain_timeout_s = drain_timeout_s
        self._signal: int | None = None
        self._is_orphan = False
        self._own_reason: str | None = None

    def listen(self) -> None:
        for number in stop_signals():
            signal.signal(number, self._note_signal)
        if self._world.torchrun_pid:
            threading.Thread(target=self._outlive_torchrun, name="orphan", daemon=True).start()

    def note_torchrun_gone(self) -> None:
        self._is_orphan = True

    def note_reason(self, reason: str) -> None:
        self._own_reason = reason

    def current(self) -> Notice | None:
        grace_s, rank = self._drain_timeout_s, self._world.rank
        if self._is_orphan:
            grace_s = min(grace_s, ORPHAN_GRACE_S)
        elif self._world.torchrun_pid and self._signal != DRAIN_SIGNAL:
            grace_s = min(grace_s, TORCHRUN_GRACE_S)
        if self._signal:
            return Notice(f"rank {rank} got {signal.Signals(self._signal).name}", grace_s)
        if self._is_orphan:
            return Notice(f"rank {rank} lost its torchrun", grace_s, is_failure=True)
        return Notice(self._own_reason, grace_s) if self._own_reason else None

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signal = number

    def _outlive_torchrun(self) -> None:
        while os.getppid() == self._world.torchrun_pid:
            time.sleep(0.25)
        self.note_torchrun_gone()
        time.sleep(ORPHAN_LIFETIME_S)
        exit_now(1)
