"""One step as the scheduler builds it: the plan to send, and the seats that await its result."""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import numpy as np

from serve.plan import PAGE, ROW, SCORE, Ints, Kind, StepPlan, Tree
from serve.request import Constraint, Logprobs
from serve.scheduler.admissions import Admissions
from serve.scheduler.sequence import Seat


class Step:
    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self.widths: list[int] = []
        self.num_streams = 0
        self.unfinished_end = 0  # where the last chunk ends, if that is short of its prompt's end
        self.admissions = Admissions()
        self.constrained: list[tuple[int, Constraint]] = []  # with its index among the seats
        self._scored: list[tuple[Seat, int]] = []  # with its number of the plan's scores
        self._scores: list[tuple[int, int]] = []
        self._pages = array("I"), array("I"), array("I")  # unsigned arrays fill faster
        self._rows: list[int] = []
        self._tokens = array("i")

    @property
    def stream_rows(self) -> Ints:
        return np.array(self._rows[: 4 * self.num_streams : 4], np.int32)

    def add_pages(self, seat: Seat, start: int) -> None:
        """Send the seat's page table from entry `start` on."""
        rows, indices, pages = self._pages
        table = seat.lease.pages
        rows += array("I", [seat.row]) * (len(table) - start)
        indices.frombytes(np.arange(start, len(table), dtype=np.int32).tobytes())
        pages.fromlist(table[start:])

    def add_row(self, seat: Seat, width: int, shared_pages: int) -> None:
        self.seats.append(seat)
        self.widths.append(width)
        self._rows += (seat.row, width, seat.length, shared_pages)
        seat.length += width
        seat.num_steps += 1

    def add_drafts(self, counts: Ints) -> None:
        """Widen the streams."""
        for index in np.flatnonzero(counts).tolist():
            count = int(counts[index])
            self.seats[index].length += count
            self.widths[index] += count
            self._rows[4 * index + 1] += count

    def settle_drafts(self, num_drafts: Ints, num_accepted: Ints) -> None:
        """Take back the lengths that rejected drafts had added, and note each request's effort."""
        for seat in self.seats[: self.num_streams]:
            seat.sequence.effort.num_steps += 1
        for index in np.flatnonzero(num_drafts).tolist():
            seat = self.seats[index]
            drafted, accepted = int(num_drafts[index]), int(num_accepted[index])
            seat.length -= drafted - accepted
            seat.sequence.effort.num_drafts += drafted
            seat.sequence.effort.num_accepted_drafts += accepted

    def add_chunk(self, seat: Seat, width: int) -> None:
        sequence, start, end = seat.sequence, seat.length, seat.length + width
        tokens = sequence.tokens
        if scored := range(max(sequence.first_unscored, start + 1), min(end + 1, len(tokens))):
            offset = sum(self.widths) - start - 1
            self._scores += [(offset + index, tokens[index]) for index in scored]
            self._scored.append((seat, len(scored)))
        self._tokens += tokens[start:end]
        self.unfinished_end = end if end < len(tokens) else 0
        self.add_row(seat, width, 0)

    def to_plan(self) -> StepPlan:
        num_sampling = len(self.seats) - bool(self.unfinished_end)
        self.constrained = [
            (index, constraint)
            for index, seat in enumerate(self.seats[:num_sampling])
            if seat.is_constrained and (constraint := seat.sequence.constraint)
        ]
        return StepPlan(
            Kind.STEP,
            num_streams=self.num_streams,
            num_sampling=num_sampling,
            num_constrained=len(self.constrained),
            admissions=self.admissions.settings,
            biases=self.admissions.biases,
            pages=np.array(self._pages, np.int32).T.ravel().view(PAGE),
            rows=np.fromiter(self._rows, np.int32, len(self._rows)).view(ROW),
            scores=np.array(self._scores, SCORE),
            tokens=np.array(self._tokens, np.int32),
        )

    def hand_out_scores(self, scores: Iterable[Logprobs]) -> Iterator[Seat]:
        """Give each sequence its own. Yields the seats whose scores are not finite."""
        rest = iter(scores)
        for seat, count in self._scored:
            sequence, own = seat.sequence, list(islice(rest, count))
            assert sequence.prompt_logprobs is not None
            sequence.prompt_logprobs += own
            if not math.isfinite(sum(score.chosen for score in own)):
                yield seat

    def find_trees(self, drafts: Ints) -> list[Tree]:
        """The constrained rows' nodes. `drafts` is as `HalfStep.wait_for_drafts` gives them."""
        counts = self.widths[: self.num_streams] + [1] * (len(self.seats) - self.num_streams)
        roots = [0, *accumulate(counts)]
        trees = []
        for index, constraint in self.constrained:
            count = counts[index]
            tokens, parents = drafts[:, index, 1:count].tolist() if count > 1 else ([], [])
            trees.append(Tree(constraint, roots[index], tokens, parents))
        return trees
