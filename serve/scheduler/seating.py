"""Who has a row and pages, and who waits for them: admission, growth, preemption and release."""

import logging
import math
from collections.abc import Iterator

from serve.plan import Capacity
from serve.scheduler.pages import Lease, PagePool
from serve.scheduler.sequence import Seat, Sequence, StreamOrder
from serve.scheduler.step import Step
from serve.scheduler.waiting import WaitingLine
from serve.stats import StepStats

# At a conservativeness of 1, admission leaves room for this share of the output still to come.
OUTPUT_RESERVE = 0.3
MAX_EXPECTED_OUTPUT = 4096

log = logging.getLogger(__name__)


class Seating:
    """A running seat is either the one with an unfinished prompt, or among the streams."""

    def __init__(
        self, capacity: Capacity, pool: PagePool, stats: StepStats, conservativeness: float
    ) -> None:
        self.waiting = WaitingLine()
        self.running: dict[Seat, None] = {}  # oldest first
        self.unfinished: Seat | None = None
        self.streams = StreamOrder()
        self._capacity, self._pool, self._stats = capacity, pool, stats
        self._reserve_share = min(1.0, OUTPUT_RESERVE * conservativeness)
        self._free_rows = list(reversed(range(capacity.num_rows)))

    @property
    def num_free_rows(self) -> int:
        return len(self._free_rows)

    def make_room(self, step: Step) -> bool:
        """Give the streams pages for this step, the last to be preempted first.

        False if some have to go without.
        """
        width = self._capacity.max_width
        cramped = [seat for seat in self.running if seat.length + width > seat.room]
        for seat in sorted(cramped, key=_priority, reverse=True):
            if seat is self.unfinished:
                continue
            length = min(seat.length + width, seat.sequence.max_length)
            num_pages = self._count_pages(length) - len(seat.lease.pages)
            while num_pages > self._pool.num_available and not seat.is_leaving:
                if len(self._free_rows) + len(self.running) < self._capacity.num_rows:
                    return False  # a seat is leaving, and its pages may be enough
                self._preempt(min(reversed(self.running), key=_priority))
            if num_pages > 0 and not seat.is_leaving:
                self._grow(step, seat, num_pages, len(seat.lease.pages))
        return True

    def admit(self, step: Step, may_be_new: bool) -> Iterator[Seat]:
        """Seat one more waiting sequence whenever asked, while they fit beside the reserve."""
        reserve = None
        while self._free_rows and (sequence := self.waiting.find_first(may_be_new)):
            if sequence.seat:
                return  # just preempted: it keeps its seat until its last step is committed
            if reserve is None:
                reserve = sum([self._reserve(seat.sequence) for seat in self.running])
            reserve += self._reserve(sequence)
            lease = self._pool.open(
                sequence.tokens[: sequence.first_unscored], sequence.request.cache_salt.encode()
            )
            # One token more makes the table end in a private page, which `StreamOrder` needs.
            length = min(len(sequence.tokens) + 1, sequence.max_length)
            num_pages = self._count_pages(length) - len(lease.pages)
            spare_pages = self._count_pages(reserve) if self.running else 0
            if num_pages + spare_pages > self._pool.num_available:
                self._pool.close(lease, sequence.tokens, 0)
                return
            yield self._seat(step, sequence, lease, num_pages)

    def finish_prompt(self, seat: Seat) -> None:
        self.unfinished = None
        self.streams.add(seat)

    def preempt_all(self) -> None:
        for seat in list(reversed(self.running)):
            self._preempt(seat)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence.seat and not sequence.seat.is_leaving:
            self._vacate(sequence.seat)

    def end_step(self, step: Step) -> None:
        """Release the seats that were kept only because this step could touch them."""
        for seat in step.seats:
            seat.num_steps -= 1
            if seat.is_leaving and not seat.num_steps:
                self._release(seat)

    def _seat(self, step: Step, sequence: Sequence, lease: Lease, num_new_pages: int) -> Seat:
        num_cached_tokens = len(lease.pages) * self._capacity.page_size
        seat = Seat(
            sequence, self._free_rows.pop(), lease, num_cached_tokens, bool(sequence.constraint)
        )
        self.waiting.remove(sequence)
        self.running[seat] = None
        self.unfinished = sequence.seat = seat
        if not sequence.has_started:
            sequence.num_cached_tokens = num_cached_tokens
            request = sequence.request
            self._stats.count_admission(request.arrival_s, len(request.prompt), num_cached_tokens)
        step.admissions.add(seat)
        self._grow(step, seat, num_new_pages, 0)
        return seat

    def _reserve(self, sequence: Sequence) -> float:
        remaining = sequence.max_length - len(sequence.tokens)
        return self._reserve_share * min(remaining, MAX_EXPECTED_OUTPUT)

    def _grow(self, step: Step, seat: Seat, num_pages: int, num_pages_sent: int) -> None:
        self._pool.grow(seat.lease, num_pages)
        seat.room = min(len(seat.lease.pages) * self._capacity.page_size, seat.sequence.max_length)
        step.add_pages(seat, num_pages_sent)

    def _preempt(self, seat: Seat) -> None:
        self._stats.num_preemptions += 1
        seat.sequence.effort.num_preemptions += 1
        log.debug("Preempted a request of %d tokens", len(seat.sequence.tokens))
        self.waiting.add(seat.sequence, at_front=True)
        self._vacate(seat)

    def _vacate(self, seat: Seat) -> None:
        """Take a seat out of all later steps: the one way out for finish, abort and preemption."""
        seat.is_leaving = True
        del self.running[seat]
        if seat is self.unfinished:
            self.unfinished = None
        else:
            self.streams.remove(seat)
        if not seat.num_steps:
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        tokens = seat.sequence.tokens
        length = 0 if seat.is_spoiled else min(seat.length, len(tokens) - 1)
        self._pool.close(seat.lease, tokens, length)
        self._free_rows.append(seat.row)
        seat.sequence.seat = None

    def _count_pages(self, num_tokens: float) -> int:
        return math.ceil(num_tokens / self._capacity.page_size)


def _priority(seat: Seat) -> int:
    return seat.sequence.request.priority
