"""The contents of each step, and what its result means for each request."""

from collections import deque
from collections.abc import Iterator

from serve.plan import Capacity, StepCosts, StepPlan, StepResult
from serve.request import Finish, Output, Request
from serve.scheduler.budget import Backlog, Streams, predict_ms, prompt_budget
from serve.scheduler.drafts import DraftPolicy, NoDrafts
from serve.scheduler.pages import PagePool
from serve.scheduler.seating import Seating
from serve.scheduler.sequence import Seat, Sequence
from serve.scheduler.step import Step
from serve.stats import StepStats

NOT_FINITE = Finish("error", "the model's logits for this request were not finite")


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
        self.progress = 0  # grows whenever a request gets further
        self.least_step_ms = 0.0  # predicted, for the step planned last
        self.stats = StepStats()
        self._costs = costs
        self._splits_prompts = splits_prompts
        self._sequences: dict[Request, Sequence] = {}
        self._seating = Seating(capacity, self.pool, self.stats, conservativeness)
        self._drafts: DraftPolicy | NoDrafts = (
            DraftPolicy(capacity, costs) if capacity.max_width > 1 else NoDrafts()
        )
        self._in_flight: deque[Step] = deque()
        # How far prompts have got since the last output. Only work repeated without any is a stall.
        self._furthest: dict[Sequence, int] = {}

    @property
    def requests(self) -> list[Request]:
        return list(self._sequences)

    @property
    def num_waiting(self) -> int:
        return self._seating.waiting.num_sequences

    @property
    def num_waiting_tokens(self) -> int:
        return self._seating.waiting.num_tokens

    @property
    def num_running(self) -> int:
        return len(self._seating.running)

    @property
    def num_preemptions(self) -> int:
        return self.stats.num_preemptions

    @property
    def has_prompts(self) -> bool:
        return bool(self.num_waiting or self._seating.unfinished)

    @property
    def has_steps(self) -> bool:
        return bool(self._in_flight)

    @property
    def newest_step(self) -> Step:
        return self._in_flight[-1]

    def add(self, request: Request, key: int) -> None:
        assert len(request.prompt) + request.sampling.max_tokens <= self.capacity.max_length
        sequence = self._sequences[request] = Sequence.start(request, key)
        self._seating.waiting.add(sequence)

    def remove(self, request: Request) -> None:
        """End a request wherever it is. One that has already ended is left alone."""
        if sequence := self._sequences.pop(request, None):
            sequence.has_ended = True
            self._furthest.pop(sequence, None)
            self._seating.remove(sequence)

    def cut_short(self, request: Request, finish: Finish) -> Output:
        """End a request that is present, and return its last output."""
        sequence = self._sequences[request]
        self.remove(request)
        return Output([], None, max(sequence.num_cached_tokens, 0), finish, sequence.effort)

    def preempt_all(self) -> None:
        self._seating.preempt_all()
        self._furthest.clear()

    def plan(self, admits_new: bool = True) -> StepPlan | None:
        """The next step, or None if nothing can run before the steps in flight are committed.

        Without `admits_new`, only requests that were preempted take a seat.
        """
        step, seating = Step(), self._seating
        admitted = seating.admit(step, admits_new) if seating.make_room(step) else iter(())
        streams = self._drafts.widen(step, self._add_streams(step))
        self._add_prompts(step, streams, admitted)
        if not step.seats:
            return None
        self._drafts.start(step.admissions.rows)
        self._in_flight.append(step)
        self.least_step_ms = predict_ms(self._costs, streams)
        return step.to_plan()

    def commit(self, result: StepResult) -> list[tuple[Request, Output]]:
        """Take in the result of the oldest step in flight."""
        step = self._in_flight.popleft()
        outputs = [
            (sequence.request, self.cut_short(sequence.request, failure))
            for sequence, failure in self._find_failures(step, result)
            if not sequence.has_ended
        ]
        self._drafts.review(step, result, self.stats)
        for index, (seat, tokens) in enumerate(zip(step.seats, result.tokens, strict=False)):
            if not tokens:
                self._spoil(seat)
            if not (sequence := seat.sequence).has_ended:
                finish = self._append(seat, tokens)
                output = sequence.make_output(tokens, result.logprobs.get(index), finish)
                outputs.append((sequence.request, output))
        self._count_step(step, result, outputs)
        self._seating.end_step(step)
        return outputs

    def _find_failures(self, step: Step, result: StepResult) -> Iterator[tuple[Sequence, Finish]]:
        for seat in step.hand_out_scores(result.scores):
            self._spoil(seat)
            yield seat.sequence, NOT_FINITE
        for index, constraint in step.constrained:
            if constraint.error:
                yield step.seats[index].sequence, Finish("error", constraint.error)

    def _spoil(self, seat: Seat) -> None:
        seat.is_spoiled = True
        self.pool.quarantine(seat.lease)

    def _add_streams(self, step: Step) -> Streams:
        shared_pages = total_shared_pages = num_keys = 0
        num_pages = self.capacity.num_pages
        for seat in self._seating.streams.seats:
            if seat.shared_pages < shared_pages:
                shared_pages = seat.shared_pages  # the least overlap since the last row added
            if seat.room > seat.length:
                step.add_row(seat, 1, shared_pages)
                num_keys += seat.length
                total_shared_pages += shared_pages
                shared_pages = num_pages
        step.num_streams = len(step.seats)
        num_shared = total_shared_pages * self.capacity.page_size
        return Streams(step.num_streams, step.num_streams, num_keys - num_shared, num_shared)

    def _add_prompts(self, step: Step, streams: Streams, admitted: Iterator[Seat]) -> None:
        seating = self._seating
        seat = seating.unfinished or next(admitted, None)
        if seat is None:
            return
        num_tokens = len(seat.sequence.tokens) - seat.length + self.num_waiting_tokens
        num_prompts = 1 + min(self.num_waiting, seating.num_free_rows)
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
            seating.finish_prompt(seat)
            budget = budget.after(context, width)
            seat = next(admitted, None) if budget.num_tokens > 0 else None

    def _append(self, seat: Seat, tokens: list[int]) -> Finish | None:
        sequence = seat.sequence
        finish = sequence.append(tokens) if tokens else NOT_FINITE
        length = len(sequence.tokens) - 1
        if finish:
            self.remove(sequence.request)
        elif length % self.capacity.page_size < len(tokens):  # this step filled a page
            self.pool.share(seat.lease, sequence.tokens, length)
        return finish

    def _count_step(
        self, step: Step, result: StepResult, outputs: list[tuple[Request, Output]]
    ) -> None:
        self.progress += len(outputs)
        last = step.seats[-1]
        if outputs:
            self._furthest.clear()
        elif step.unfinished_end > self._furthest.get(last.sequence, 0) and not last.is_leaving:
            self.progress += 1
            self._furthest[last.sequence] = step.unfinished_end
        self.stats.count_step(
            sum([len(output.tokens) for _, output in outputs]),
            step.num_streams,
            sum(map(len, result.tokens[: step.num_streams])),
        )
