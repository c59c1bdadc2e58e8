"""One step as the scheduler builds it: the plan to send, and the seats that await its result."""

import math
from array import array

import numpy as np

from serve.plan import ADMISSION, BIAS, PAGE, ROW, Kind, StepPlan
from serve.scheduler.sequence import Seat


class Step:
    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self.widths: list[int] = []
        self.num_streams = 0
        self.unfinished_end = 0  # where the last chunk ends, if that is short of its prompt's end
        self._admissions: list[tuple[float, ...]] = []
        self._biases: list[tuple[int, int, int, float]] = []
        self._pages = array("i"), array("i"), array("i")
        self._rows: list[int] = []
        self._tokens = array("i")

    def add_admission(self, seat: Seat) -> None:
        sequence = seat.sequence
        sampling, prompt_length = sequence.request.sampling, len(sequence.request.prompt)
        stops = sampling.stop_tokens if sampling.min_tokens else ()
        biases = [*sampling.logit_bias.items(), *((token, -math.inf) for token in stops)]
        self._biases += [(seat.row, index, *bias) for index, bias in enumerate(biases)]
        settings = {
            "row": seat.row,
            "length": seat.length,
            "prompt_length": prompt_length,
            "min_length": prompt_length + sampling.min_tokens,
            "key_low": sequence.key % 2**32 - 2**31,
            "key_high": sequence.key // 2**32 - 2**31,
            "top_logprobs": -1 if sampling.top_logprobs is None else sampling.top_logprobs,
            "num_biases": len(sampling.logit_bias),
            "num_stops": len(stops),
        }
        names = ADMISSION.names or ()
        self._admissions.append(
            tuple(settings[name] if name in settings else getattr(sampling, name) for name in names)
        )

    def add_pages(self, seat: Seat, start: int) -> None:
        """Send the seat's page table from entry `start` on."""
        rows, indices, pages = self._pages
        table = seat.lease.pages
        rows += array("i", [seat.row]) * (len(table) - start)
        indices.frombytes(np.arange(start, len(table), dtype=np.int32).tobytes())
        pages.fromlist(table[start:])

    def add_row(self, seat: Seat, width: int, shared_pages: int) -> None:
        self.seats.append(seat)
        self.widths.append(width)
        self._rows += (seat.row, width, seat.length, shared_pages)
        seat.length += width
        seat.num_steps += 1

    def add_chunk(self, seat: Seat, width: int) -> None:
        tokens, end = seat.sequence.tokens, seat.length + width
        self._tokens += tokens[seat.length : end]
        self.unfinished_end = end if end < len(tokens) else 0
        self.add_row(seat, width, 0)

    def to_plan(self) -> StepPlan:
        return StepPlan(
            Kind.STEP,
            num_streams=self.num_streams,
            num_sampling=len(self.seats) - bool(self.unfinished_end),
            admissions=np.array(self._admissions, ADMISSION),
            biases=np.array(self._biases, BIAS),
            pages=np.array(self._pages, np.int32).T.ravel().view(PAGE),
            rows=np.array(self._rows, np.int32).view(ROW),
            tokens=np.array(self._tokens, np.int32),
        )
