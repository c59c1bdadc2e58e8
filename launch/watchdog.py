"""The thread on every rank that decides when the job drains and how it ends."""

import faulthandler
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.structs import replace

from launch.notices import Notice, Notices
from launch.process import exit_now
from launch.roster import Ending, Phase, Roster
from launch.world import World

logger = logging.getLogger(__name__)

TICK_S = 0.2
SILENT_S = 3.0  # without a beat: the rank counts as frozen
LOST_S = 6.0  # the same on another node, where a dead rank looks no different: the job ends
STORE_LOST_S = 5.0  # without an answer from torchrun's store; sooner, as it silences every rank
STALLED_S = 10.0  # without progress: the server stops calling itself healthy
WIND_UP_S = 2.5  # for the ranks to stop after a drain's deadline
EXIT_S = 2.0  # for the event loop to tell its clients of a failure


class Pulse(NamedTuple):
    step: int = 0
    progress: int | None = None  # None while no progress is owed


class Watchdog:
    """A thread, since a hung loop cannot watch itself.

    The event loop writes `phase` and `pulse`, reads `trouble` and `has_failed`, and awaits the
    futures.
    """

    def __init__(
        self, world: World, roster: Roster, notices: Notices, stall_s: float, join_s: float
    ) -> None:
        self.phase = Phase.JOINING
        self.pulse: Callable[[], Pulse] = Pulse
        self.has_task = False  # a job with one has failed if it stops before it has loaded
        self.trouble: str | None = None  # why the job is stalled, before it is given up
        self.draining: Future[Notice] = Future()
        self.overdue: Future[None] = Future()  # the drain has run out of time
        self.ending: Future[Ending] = Future()
        for future in (self.draining, self.overdue, self.ending):
            future.set_running_or_notify_cancel()  # so that no one who awaits it can cancel it
        self._world, self._roster, self._notices = world, roster, notices
        self._stall_s, self._join_s = stall_s, join_s
        self._now_s = self._stepped_s = self._progressed_s = 0.0
        self._last_pulse = Pulse()
        self._deadline_s = math.inf
        self._error: tuple[str, float] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._error) or (self.ending.done() and self.ending.result().is_failure)

    def start(self) -> None:
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def stop(self, reason: str) -> None:
        """Drain the job, as a signal would."""
        self._notices.note_reason(reason)

    def report(self, error: str) -> None:
        """End the job for this rank's error, unless it is only the effect of an earlier cause."""
        self._error = self._error or (error, self._now_s)

    def _run(self) -> None:
        try:
            while not (ending := self._tick()):
                start = time.monotonic()
                time.sleep(TICK_S)
                # Time in which this process was itself suspended is held against no one.
                self._now_s += min(time.monotonic() - start, 1.0)
        except Exception:
            ending = Ending(f"the watchdog failed: {traceback.format_exc()}")
        self._end(ending)

    def _tick(self) -> Ending | None:
        # The last resort, should this thread hang too: it needs no interpreter lock.
        faulthandler.dump_traceback_later(self._patience_s(self._world.rank) + 10, exit=True)
        pulse = self.pulse()
        if pulse.step != self._last_pulse.step:
            self._stepped_s = self._now_s
        if pulse.progress is None or pulse.progress != self._last_pulse.progress:
            self._progressed_s = self._now_s
        self._last_pulse = pulse
        is_serving = self.phase is Phase.SERVING
        patience_s = STORE_LOST_S if is_serving else self._patience_s(self._world.rank)
        notice = self._notices.current()
        self._roster.exchange(self._now_s, self.phase, pulse.step, notice, patience_s)
        if not self._roster.has_store:
            self._notices.note_torchrun_gone()
        return (
            self._roster.ending
            or self._check_deaths()
            or self._check_error()
            or self._check_notices()
            or self._check_joining()
            or self._check_stall()
        )

    def _check_deaths(self) -> Ending | None:
        for rank in self._roster.dead:
            if self._roster.beats[rank].phase is not Phase.DONE:
                return Ending(f"rank {rank} died: it crashed or was killed, as for lack of memory")
        return None

    def _check_error(self) -> Ending | None:
        """A death makes the other ranks' collectives fail, so first hear from every rank."""
        if self._error:
            error, since_s = self._error
            is_everyone_alive = min(self._roster.heard_s.values()) > since_s + 2 * TICK_S
            if is_everyone_alive or self._now_s > since_s + LOST_S + 1:
                return Ending(f"rank {self._world.rank} failed: {error}")
        return None

    def _check_notices(self) -> Ending | None:
        beats = self._roster.beats.values()
        if not (notices := [beat.notice for beat in beats if beat.notice]):
            return None
        notice = min(notices, key=lambda notice: notice.grace_s)
        is_serving = self.phase in (Phase.SERVING, Phase.DONE)
        grace_s = notice.grace_s if is_serving else SILENT_S
        self._deadline_s = min(self._deadline_s, self._now_s + grace_s)
        if not self.draining.done():
            self.draining.set_result(notice)
        if self._now_s >= self._deadline_s and not self.overdue.done():
            self.overdue.set_result(None)
        is_done = not is_serving or all(beat.phase is Phase.DONE for beat in beats)
        if is_done and len(beats) == len(self._roster.heard_s) and not self._error:
            if self.has_task and not is_serving:
                return Ending(f"{notice.reason} before the job's task began")
            return Ending(notice.reason, notice.is_failure)
        if self._now_s > self._deadline_s + WIND_UP_S:
            cause = f"{notice.reason}, but the ranks did not stop in time: {self._blame()}"
            return Ending(cause, is_hang=is_serving)
        return None

    def _check_joining(self) -> Ending | None:
        if self.phase is Phase.JOINING and self._world.size > 1 and self._now_s > self._join_s:
            return Ending(
                f"the ranks did not pass an all-reduce within --dist-timeout ({self._join_s:g} s): "
                f"{self._blame()}. Check that all nodes run and can reach each other; "
                "NCCL_DEBUG=INFO shows the links that NCCL tries",
                is_hang=True,
            )
        return None

    def _check_stall(self) -> Ending | None:
        stalled_s = self._now_s - self._progressed_s
        if stalled_s > self._stall_s:
            cause = f"no request advanced within --watchdog-timeout ({self._stall_s:g} s)"
            return Ending(f"{cause}: {self._blame()}", is_hang=True)
        if any(self._silence_s(rank) > self._patience_s(rank) for rank in self._roster.beats):
            return Ending(f"a rank is frozen or lost: {self._blame()}", is_hang=True)
        is_stalled = stalled_s > min(STALLED_S, self._stall_s / 2) or self._silent_ranks()
        self.trouble = self._blame() if is_stalled else None
        return None

    def _silence_s(self, rank: int) -> float:
        return self._now_s - self._roster.heard_s[rank]

    def _silent_ranks(self) -> list[int]:
        limit_s = min(SILENT_S, self._stall_s / 2)
        return [rank for rank in self._roster.beats if self._silence_s(rank) > limit_s]

    def _patience_s(self, rank: int) -> float:
        if self.phase is not Phase.SERVING:  # loading can hold the interpreter lock for long
            return max(self._stall_s, self._join_s)
        return self._stall_s if rank in self._world.local_ranks else min(self._stall_s, LOST_S)

    def _blame(self) -> str:
        """Which rank holds the others up."""
        steps = {rank: beat.step for rank, beat in self._roster.beats.items()}
        if missing := sorted(self._roster.heard_s.keys() - steps):
            return f"rank {missing[0]} never started"
        if silent := self._silent_ranks():
            rank, silence_s = silent[0], self._silence_s(silent[0])
            return f"rank {rank} has been silent for {silence_s:.0f} s, since step {steps[rank]}"
        last, first = min(steps, key=steps.__getitem__), max(steps.values())
        if self._stepped_s == self._now_s:  # beats are not taken at once, so moving steps differ
            return f"steps still finish, up to step {first}, but get no further"
        if steps[last] < first:
            return f"rank {last} is behind, at step {steps[last]} of {first}"
        return f"every rank is at step {first}"

    def _end(self, proposal: Ending) -> None:
        """Log the first cause once, and see to it that this process exits."""
        faulthandler.dump_traceback_later(EXIT_S + 5, exit=True)
        world = self._world
        agreed = self._roster.agree(replace(proposal, reporter=world.rank))
        ending = agreed or replace(proposal, reporter=world.local_ranks[0])
        if ending.is_failure and ending.reporter == world.rank:
            logger.error("%s", ending.cause)
        if ending.is_hang:
            logger.error("The stacks of rank %d:", world.rank)
            faulthandler.dump_traceback()
        frozen = [rank for rank in self._silent_ranks() if rank in world.local_ranks]
        if world.rank == min(set(world.local_ranks) - set(frozen), default=None):
            for rank in frozen:  # torchrun would give it 30 s
                logger.error("Killing rank %d. Its stacks:", rank)
                self._roster.kill(rank)
        time.sleep(2 * TICK_S if world.size > 1 else 0)  # the store may go once this rank has
        self.ending.set_result(ending)
        time.sleep(EXIT_S)
        exit_now(int(ending.is_failure))
