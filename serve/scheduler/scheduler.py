"""Admission, preemption and the contents of each step."""

import logging
import math
from collections import deque
from collections.abc import Iterator

from serve.plan import Capacity, StepCosts, StepPlan, StepResult
from serve.request import Finish, Output, Request
from serve.scheduler.budget import Backlog, Streams, predict_ms, prompt_budget
from serve.scheduler.drafts import DraftPolicy
from serve.scheduler.pages import Lease, PagePool
from serve.scheduler.sequence import Seat, Sequence, StreamOrder
from serve.scheduler.step import Step
from serve.scheduler.waiting import WaitingLine
from serve.stats import StepStats

# At a conservativeness of 1, admission leaves room for this share of the output still to come.
OUTPUT_RESERVE = 0.3
MAX_EXPECTED_OUTPUT = 4096
NOT_FINITE = Finish("error", "the model's logits for this request were not finite")

log = logging.getLogger(__name__)


class Scheduler:
    """Streams advance in every step; prompts fill what is left of it, by priority and arrival.

    So at most one prompt is ever unfinished. Its pages are shared as soon as their write is
    planned, which lets the requests behind it reuse its prefix, even within the same step.
    """

    def __init__(
        self,
        capacity: Capacity,
        costs: StepCosts,
        *,
        shares_prefixes: bool = True,
        splits_prompts: bool = True,
        conservativeness: float = 1.0,
    ) -> None:
        self.capacity = capacity
        self.pool = PagePool(capacity.num_pages, capacity.page_size, shares_prefixes)
        self.progress = 0  # grows whenever some request gets further than it has been
        self.least_step_ms = 0.0  # predicted, for the step planned last
        self.num_preemptions = 0
        self.admits_new = True  # if not, only requests that were preempted take a seat
        self.stats = StepStats()
        self._costs = costs
        self._splits_prompts = splits_prompts
        self._reserve_share = min(1.0, OUTPUT_RESERVE * conservativeness)
        self._sequences: dict[Request, Sequence] = {}
        self._num_constrained = 0
        self._drafts = DraftPolicy(capacity, costs) if capacity.max_width > 1 else None
        self._waiting = WaitingLine()
        self._running: dict[Seat, None] = {}  # oldest first
        self._streams = StreamOrder()
        self._unfinished: Seat | None = None
        self._free_rows = list(reversed(range(capacity.num_rows)))
        self._in_flight: deque[Step] = deque()

    @property
    def requests(self) -> list[Request]:
        return list(self._sequences)

    @property
    def num_waiting(self) -> int:
        return self._waiting.num_sequences

    @property
    def num_waiting_tokens(self) -> int:
        return self._waiting.num_tokens

    @property
    def has_steps(self) -> bool:
        return bool(self._in_flight)

    @property
    def newest_step(self) -> Step:
        return self._in_flight[-1]

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def has_prompts(self) -> bool:
        return bool(self.num_waiting or self._unfinished)

    def add(self, request: Request, key: int) -> None:
        assert len(request.prompt) + request.sampling.max_tokens <= self.capacity.max_length
        sequence = self._sequences[request] = Sequence.start(request, key)
        self._num_constrained += bool(request.constraint)
        self._waiting.add(sequence)

    def remove(self, request: Request) -> None:
        """End a request wherever it is. One that has already ended is left alone."""
        if sequence := self._sequences.pop(request, None):
            self._num_constrained -= bool(request.constraint)
            if sequence in self._waiting:
                self._waiting.remove(sequence)
            if sequence.seat and not sequence.seat.is_leaving:
                self._vacate(sequence.seat)

    def cut_short(self, request: Request, finish: Finish) -> Output:
        """End a request that is present, and return its last output."""
        sequence = self._sequences[request]
        self.remove(request)
        return Output([], None, max(sequence.num_cached_tokens, 0), finish, sequence.effort)

    def preempt_all(self) -> None:
        for seat in list(reversed(self._running)):
            self._preempt(seat)

    def __contains__(self, request: Request) -> bool:
        return request in self._sequences

    def plan(self) -> StepPlan | None:
        """The next step, or None if nothing can run before the steps in flight are committed."""
        step = Step()
        may_admit = self._make_room(step)
        streams = self._add_streams(step)
        self._add_prompts(step, streams, may_admit)
        if not step.seats:
            return None
        self._in_flight.append(step)
        self.least_step_ms = predict_ms(self._costs, streams)
        return step.to_plan(self._num_constrained > 0)

    def commit(self, result: StepResult) -> list[tuple[Request, Output]]:
        """Take in the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        spoiled = [s.request for s in step.hand_out_scores(result.scores) if s.request in self]
        outputs = [(request, self.cut_short(request, NOT_FINITE)) for request in spoiled]
        if self._drafts and step.num_streams:
            self.stats.count_drafts(step.num_streams, *self._drafts.review(step, result))
        for index, (seat, tokens) in enumerate(zip(step.seats, result.tokens, strict=False)):
            sequence = seat.sequence
            if index < step.num_streams:
                seat.length -= step.widths[index] - len(tokens)
                sequence.effort.num_steps += 1
            if not tokens:
                seat.is_spoiled = True
                self.pool.quarantine(seat.lease)
            if sequence.request in self._sequences:
                finish = self._append(seat, tokens)
                output = sequence.make_output(tokens, result.logprobs.get(index), finish)
                outputs.append((sequence.request, output))
        self.progress += len(outputs)
        self.stats.count_step(
            sum([len(output.tokens) for _, output in outputs]),
            step.num_streams,
            sum(map(len, result.tokens[: step.num_streams])),
        )
        if step.unfinished_end > (last := step.seats[-1].sequence).furthest:
            self.progress += 1
            last.furthest = step.unfinished_end
        for seat in step.seats:
            seat.num_steps -= 1
            if seat.is_leaving and not seat.num_steps:
                self._release(seat)
        return outputs

    def _append(self, seat: Seat, tokens: list[int]) -> Finish | None:
        sequence = seat.sequence
        finish = sequence.append(tokens) if tokens else NOT_FINITE
        if seat.is_leaving:  # preempted while this step ran
            self._waiting.num_tokens += len(tokens)
        length = len(sequence.tokens) - 1
        if finish:
            self.remove(sequence.request)
        elif length % self.capacity.page_size < len(tokens):  # this step filled a page
            self.pool.share(seat.lease, sequence.tokens, length)
        return finish

    def _make_room(self, step: Step) -> bool:
        """Give the streams pages for this step, the last to be preempted first.

        False if some have to go without.
        """
        width = self.capacity.max_width
        cramped = [seat for seat in self._running if seat.length + width > seat.room]
        for seat in sorted(cramped, key=_priority, reverse=True):
            if seat is self._unfinished:
                continue
            length = min(seat.length + width, seat.sequence.max_length)
            num_pages = self._count_pages(length) - len(seat.lease.pages)
            while num_pages > self.pool.num_available and not seat.is_leaving:
                if len(self._free_rows) + len(self._running) < self.capacity.num_rows:
                    return False  # a seat is leaving, and its pages may be enough
                self._preempt(min(reversed(self._running), key=_priority))
            if num_pages > 0 and not seat.is_leaving:
                self._grow(step, seat, num_pages, len(seat.lease.pages))
        return True

    def _add_streams(self, step: Step) -> Streams:
        shared_pages = total_shared_pages = num_keys = 0
        for seat in self._streams.seats:
            if seat.shared_pages < shared_pages:
                shared_pages = seat.shared_pages  # the least overlap since the last row added
            if seat.room > seat.length:
                step.add_row(seat, 1, shared_pages)
                num_keys += seat.length
                total_shared_pages += shared_pages
                shared_pages = self.capacity.num_pages
        step.num_streams = len(step.seats)
        num_shared = total_shared_pages * self.capacity.page_size
        streams = Streams(step.num_streams, step.num_streams, num_keys - num_shared, num_shared)
        if self._drafts and step.seats:
            self._drafts.widen(step, streams)
        return streams._replace(num_tokens=sum(step.widths))

    def _add_prompts(self, step: Step, streams: Streams, may_admit: bool) -> None:
        admitted = self._admit(step) if may_admit else iter(())
        seat = self._unfinished or next(admitted, None)
        if seat is None:
            return
        num_tokens = len(seat.sequence.tokens) - seat.length + self.num_waiting_tokens
        num_prompts = 1 + min(self.num_waiting, len(self._free_rows))
        backlog = Backlog(num_prompts, num_tokens, seat.length)
        budget = prompt_budget(self._costs, streams, backlog, self.capacity.max_chunk)
        while seat:
            tokens, context = seat.sequence.tokens, seat.length
            width = budget.chunk(context, len(tokens) - context)
            if not self._splits_prompts and width < len(tokens) - context:
                width = len(tokens) - context if len(step.seats) == step.num_streams else 0
            if width == 0:
                return
            step.add_chunk(seat, width)
            self.pool.share(seat.lease, tokens, seat.length)
            if seat.length < len(tokens):
                return
            self._unfinished = None
            self._streams.add(seat)
            budget = budget.after(context, width)
            seat = next(admitted, None) if budget.num_tokens > 0 else None

    def _admit(self, step: Step) -> Iterator[Seat]:
        """Seat one more waiting sequence whenever asked, while they fit beside the reserve."""
        reserve = None
        while self._free_rows and (sequence := self._waiting.find_first(self.admits_new)):
            if sequence.seat:
                return  # just preempted: it keeps its seat until its last step is committed
            if reserve is None:
                reserve = sum(self._reserve(seat.sequence) for seat in self._running)
            reserve += self._reserve(sequence)
            lease = self.pool.open(
                sequence.tokens[: sequence.first_unscored], sequence.request.cache_salt.encode()
            )
            # One token more makes the table end in a private page, which `StreamOrder` needs.
            length = min(len(sequence.tokens) + 1, sequence.max_length)
            num_pages = self._count_pages(length) - len(lease.pages)
            spare_pages = self._count_pages(reserve) if self._running else 0
            if num_pages + spare_pages > self.pool.num_available:
                self.pool.close(lease, sequence.tokens, 0)
                return
            yield self._seat(step, sequence, lease, num_pages)

    def _seat(self, step: Step, sequence: Sequence, lease: Lease, num_new_pages: int) -> Seat:
        num_cached_tokens = len(lease.pages) * self.capacity.page_size
        seat = Seat(sequence, self._free_rows.pop(), lease, num_cached_tokens)
        self._waiting.remove(sequence)
        self._running[seat] = None
        self._unfinished = sequence.seat = seat
        if self._drafts:
            self._drafts.start(seat.row)
        if not sequence.has_started:
            sequence.num_cached_tokens = num_cached_tokens
            request = sequence.request
            self.stats.count_admission(request.arrival_s, len(request.prompt), num_cached_tokens)
        step.add_admission(seat)
        self._grow(step, seat, num_new_pages, 0)
        return seat

    def _reserve(self, sequence: Sequence) -> float:
        remaining = sequence.max_length - len(sequence.tokens)
        return self._reserve_share * min(remaining, MAX_EXPECTED_OUTPUT)

    def _grow(self, step: Step, seat: Seat, num_pages: int, num_pages_sent: int) -> None:
        self.pool.grow(seat.lease, num_pages)
        seat.room = min(len(seat.lease.pages) * self.capacity.page_size, seat.sequence.max_length)
        step.add_pages(seat, num_pages_sent)

    def _preempt(self, seat: Seat) -> None:
        self.num_preemptions += 1
        seat.sequence.effort.num_preemptions += 1
        log.debug("Preempted a request of %d tokens", len(seat.sequence.tokens))
        self._waiting.add(seat.sequence, at_front=True)
        self._vacate(seat)

    def _vacate(self, seat: Seat) -> None:
        """Take a seat out of all later steps: the one way out for finish, abort and preemption."""
        seat.is_leaving = True
        del self._running[seat]
        if seat is self._unfinished:
            self._unfinished = None
        else:
            self._streams.remove(seat)
        if not seat.num_steps:
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        tokens = seat.sequence.tokens
        length = 0 if seat.is_spoiled else min(seat.length, len(tokens) - 1)
        self.pool.close(seat.lease, tokens, length)
        self._free_rows.append(seat.row)
        seat.sequence.seat = None

    def _count_pages(self, num_tokens: float) -> int:
        return math.ceil(num_tokens / self.capacity.page_size)


def _priority(seat: Seat) -> int:
    return seat.sequence.request.priority
