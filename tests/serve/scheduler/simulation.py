"""A slow, obvious device, and a loop that drives the scheduler against it.

The device sees only decoded plans, and checks each one for all that a real runner relies on.
"""

import random
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from serve.plan import Capacity, StepCosts, StepResult, decode, encode
from serve.request import Logprobs, Request, Sampling
from serve.scheduler.scheduler import Scheduler

VOCAB_SIZE = 6
REJECTED_DRAFT = -1


def chain(digest, token):
    return hash((digest, token))


def next_token(digest, seed):
    return hash((seed, digest)) % 1009 % VOCAB_SIZE


def output_alone(request):
    """The tokens and the finish reason that a request must get, whatever else is served."""
    sampling, digest, output = request.sampling, 0, []
    for token in request.prompt:
        digest = chain(digest, token)
    while len(output) < sampling.max_tokens:
        output.append(next_token(digest, sampling.seed))
        if output[-1] in sampling.stop_tokens:
            return output, "stop"
        digest = chain(digest, output[-1])
    return output, "length"


def count_common(ours, theirs):
    return sum(takewhile(bool, map(int.__eq__, ours, theirs)))


class Slot(NamedTuple):
    token: int
    digest: int  # of all tokens up to and including this one
    fault: object = None  # stands for the non-finite value that this KV descends from


@dataclass(eq=False)
class Row:
    seed: int
    length: int
    num_cached_pages: int
    known_faults: frozenset  # reported to the scheduler before this admission
    pages: list = field(default_factory=list)
    writers: list = field(default_factory=list)  # whose each page was when it entered the table
    last_token: int | None = None


class Launch(NamedTuple):
    result: StepResult
    rows: set
    pages: set
    faults: set


class Device:
    def __init__(self, capacity, rng, fault_rate):
        self.capacity = capacity
        self.in_flight = deque()
        self._rng = rng
        self._fault_rate = fault_rate
        self._rows = {}
        self._slots = {}
        self._writers = {}  # by page: the row that it was last given to
        self._known_faults = frozenset()

    def launch(self, plan):
        self._admit(plan.admissions)
        self._enter_pages(plan.pages)
        self._check_shape(plan)
        rows = [self._rows[index] for index in plan.rows["row"].tolist()]
        self._check_shared_pages(plan, rows)
        tokens, yields = iter(plan.tokens.tolist()), []
        for index, (row, (_, width, length, _)) in enumerate(
            zip(rows, plan.rows.tolist(), strict=True)
        ):
            if index < plan.num_streams:
                assert row.length <= length
                yields.append(self._write_stream(row, width))
            else:
                assert row.length == length
                yields.append(self._write_chunk(row, [next(tokens) for _ in range(width)]))
        faults = [self._read(row) for row in rows][: plan.num_sampling]
        result = [[] if fault else new for fault, new in zip(faults, yields, strict=False)]
        pages = {page for row in rows for page in row.pages}
        indices = set(plan.rows["row"].tolist())
        result = StepResult(result, {}, self._score(plan, rows))
        self.in_flight.append(Launch(result, indices, pages, set().union(*faults)))

    def collect(self):
        launch = self.in_flight.popleft()
        self._known_faults |= launch.faults
        return launch.result

    def _score(self, plan, rows):
        """A score is a digest of the text up to and including its token."""
        places = [
            (row, length + offset)
            for row, (_, width, length, _) in zip(rows, plan.rows.tolist(), strict=True)
            for offset in range(width)
        ]
        return [
            Logprobs(chain(self._slots[self._locate(*places[place])].digest, token), [])
            for place, token in plan.scores.tolist()
        ]

    def _admit(self, admissions):
        assert len(set(admissions["row"])) == len(admissions)
        for index, length, key_low in admissions[["row", "length", "key_low"]].tolist():
            assert 0 <= index < self.capacity.num_rows
            assert not any(index in launch.rows for launch in self.in_flight)
            num_cached_pages, rest = divmod(length, self.capacity.page_size)
            assert rest == 0
            self._rows[index] = Row(key_low + 2**31, length, num_cached_pages, self._known_faults)

    def _enter_pages(self, entries):
        for row_index, index, page in entries.tolist():
            row = self._rows[row_index]
            assert index == len(row.pages) and 0 <= page < self.capacity.num_pages
            if index >= row.num_cached_pages:
                assert not any(page in launch.pages for launch in self.in_flight)
                self._writers[page] = row
            row.pages.append(page)
            row.writers.append(self._writers[page])

    def _check_shape(self, plan):
        widths = plan.rows["width"].tolist()
        assert len(set(plan.rows["row"])) == len(widths) and min(widths) > 0
        assert max(widths[: plan.num_streams], default=0) <= self.capacity.max_width
        assert sum(widths[plan.num_streams :]) == len(plan.tokens) <= self.capacity.max_chunk
        assert max(plan.num_streams, len(widths) - 1) <= plan.num_sampling <= len(widths)

    def _check_shared_pages(self, plan, rows):
        """The overlaps are exact, and the streams with any one page in common are neighbours."""
        streams = rows[: plan.num_streams]
        overlaps = [0] * len(rows)
        for index, (before, row) in enumerate(pairwise(streams), 1):
            overlaps[index] = count_common(before.pages, row.pages)
            assert overlaps[index] * self.capacity.page_size <= min(before.length, row.length)
        assert plan.rows["shared_pages"].tolist() == overlaps
        pages = [page for row in streams for page in row.pages]
        assert len(pages) - sum(overlaps) == len(set(pages))

    def _write_chunk(self, row, tokens):
        for token in tokens:
            self._append(row, token)
        return [row.last_token]

    def _write_stream(self, row, width):
        for position in range(row.length, row.length + width):
            self._write(row, position, Slot(REJECTED_DRAFT, 0))
        return [self._append(row, row.last_token) for _ in range(self._rng.randint(1, width))]

    def _append(self, row, token):
        before = self._slots[self._locate(row, row.length - 1)] if row.length else Slot(0, 0)
        fault = before.fault or (object() if self._rng.random() < self._fault_rate else None)
        digest = chain(before.digest, token)
        self._write(row, row.length, Slot(token, digest, fault))
        row.length += 1
        row.last_token = next_token(digest, row.seed)
        return row.last_token

    def _write(self, row, position, slot):
        page, offset = self._locate(row, position)
        assert self._writers[page] is row
        self._slots[page, offset] = slot

    def _read(self, row):
        """Check that the row's KV is one unbroken sequence, and return the faults in it."""
        assert [self._writers[page] for page in row.pages] == row.writers
        digest, faults = 0, set()
        for position in range(row.length):
            slot = self._slots[self._locate(row, position)]
            digest = chain(digest, slot.token)
            assert slot.digest == digest
            faults.add(slot.fault)
        assert not faults & row.known_faults
        return faults - {None}

    def _locate(self, row, position):
        index, offset = divmod(position, self.capacity.page_size)
        return row.pages[index], offset


def flat_costs(capacity):
    """Costs under which every step takes the same time, so that chunks are as large as allowed."""
    return StepCosts([capacity.max_step_tokens], [1.0], 1e-9, 1e-9)


class Simulation:
    def __init__(self, costs=None, *, depth=2, fault_rate=0.0, seed=0, policy=None, **capacity):
        roomy = {"num_rows": 8, "num_pages": 256, "page_size": 4, "max_chunk": 64}
        capacity = roomy | capacity
        capacity.setdefault("max_length", capacity["num_pages"] * capacity["page_size"])
        self.capacity = Capacity(**capacity)
        costs = costs or flat_costs(self.capacity)
        self.scheduler = Scheduler(self.capacity, costs, **policy or {})
        self.device = Device(self.capacity, random.Random(seed), fault_rate)
        self.outputs = {}
        self.aborted = set()
        self.plans = []
        self.admits_new = True
        self._depth = depth

    @property
    def is_busy(self):
        return bool(self.scheduler.requests or self.device.in_flight)

    @property
    def num_prompt_tokens_computed(self):
        return sum(len(plan.tokens) for plan in self.plans)

    def add(self, prompt, max_tokens=1, seed=0, priority=0, cache_salt="", **sampling):
        sampling = Sampling(max_tokens=max_tokens, seed=seed, **sampling)
        request = Request(array("i", prompt), sampling, print, 0, (), priority, cache_salt)
        self.outputs[request] = []
        self.scheduler.add(request, key=seed)
        return request

    def abort(self, request):
        self.scheduler.remove(request)
        self.aborted.add(request)

    def launch(self):
        plan = self.scheduler.plan(self.admits_new)
        if plan is None:
            assert self.device.in_flight or not self.scheduler.requests
        else:
            self.plans.append(decode(encode(plan)))
            self.device.launch(self.plans[-1])
        return plan

    def commit(self):
        for request, output in self.scheduler.commit(self.device.collect()):
            assert request not in self.aborted
            assert output.tokens or output.finish
            self.outputs[request].append(output)

    def step(self, between=lambda: None):
        """One turn of the step loop, which lets clients act `between` a launch and its commit."""
        plan = self.launch()
        between()
        while len(self.device.in_flight) >= (self._depth if plan else 1):
            self.commit()

    def serve(self, prompt, **sampling):
        """Run one request to its end, and return how many of its tokens came from the cache."""
        request = self.add(prompt, **sampling)
        self.run()
        return self.outputs[request][-1].num_cached_tokens

    def run(self):
        """Step until idle, and check every output so far."""
        for _ in range(10_000):
            if not self.is_busy:
                break
            self.step()
        assert not self.is_busy
        for request in self.outputs:
            self._check_output(request)

    def check_accounts(self):
        """Check that nothing is held, and that each page is there once. Empties the cache."""
        scheduler, pool, num_pages = self.scheduler, self.scheduler.pool, self.capacity.num_pages
        assert scheduler.num_running == scheduler.num_waiting == scheduler.num_waiting_tokens == 0
        assert pool.num_available == num_pages
        everything = pool.open(array("i", [0]))
        pool.grow(everything, num_pages)
        assert sorted(everything.pages) == list(range(num_pages))
        assert pool.num_available == 0

    def count_events(self):
        finishes = [outputs[-1].finish for outputs in self.outputs.values() if outputs]
        events = Counter(finish.reason if finish else "abort" for finish in finishes)
        events["preemption"] = self.scheduler.num_preemptions
        for plan in self.plans:
            events["cache hit"] += (plan.admissions["length"] > 0).sum()
            events["mixed step"] += 0 < plan.num_streams < len(plan.rows)
            events["split prompt"] += plan.num_sampling < len(plan.rows)
            events["shared read"] += plan.rows["shared_pages"].any()
            events["score"] += len(plan.scores) > 0
            events["draft"] += (plan.rows["width"][: plan.num_streams] > 1).any()
        return events

    def _check_output(self, request):
        outputs = self.outputs[request]
        tokens = [token for output in outputs for token in output.tokens]
        reason = outputs[-1].finish.reason if outputs and outputs[-1].finish else None
        expected_tokens, expected_reason = output_alone(request)
        assert not any(output.finish for output in outputs[:-1])
        assert reason or request in self.aborted
        if (start := request.sampling.prompt_logprobs_start) and outputs and reason != "error":
            digests = list(accumulate(request.prompt, chain, initial=0))[1 + start :]
            assert [score.chosen for score in outputs[0].prompt_logprobs] == digests
            assert not any(output.prompt_logprobs for output in outputs[1:])
        if reason in (None, "error"):
            assert tokens == expected_tokens[: len(tokens)]
            assert tokens != expected_tokens or not tokens
        else:
            assert (tokens, reason) == (expected_tokens, expected_reason)
