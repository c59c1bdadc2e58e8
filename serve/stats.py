"""Running totals, for the log and for /metrics. They grow by the step or by the request."""

import time
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

# From a millisecond to over an hour.
BOUNDS_S = tuple(
    round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7)
)


class Histogram:
    """Unlike prometheus_client's, it takes all of a step's tokens in one observation."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, duration_s: float, count: int = 1) -> None:
        self.counts[bisect_left(BOUNDS_S, duration_s)] += count
        self.sum_s += duration_s * count


class Totals(NamedTuple):
    time_s: float
    num_prompt_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    num_verifications: int
    num_drafts: int
    num_accepted_drafts: int


class Rates(NamedTuple):
    prompt_tokens_per_s: float = 0.0  # with those that were cached
    output_tokens_per_s: float = 0.0
    cache_hit_rate: float = 0.0
    accept_length: float = 0.0  # a stream's tokens in a step
    accept_rate: float = 0.0  # of the drafts


class StepStats:
    """What the scheduler has done. Nothing here bears on its decisions."""

    def __init__(self) -> None:
        self.num_prompt_tokens = self.num_cached_tokens = self.num_output_tokens = 0
        self.num_verifications = self.num_drafts = self.num_accepted_drafts = 0
        self.num_preemptions = 0
        self.queue_time, self.inter_token_latency = Histogram(), Histogram()
        self.rates = Rates()  # over the last window
        self._last_step_s = time.monotonic()
        self._window_start = self._read_totals()

    def count_admission(self, arrival_s: float, num_tokens: int, num_cached_tokens: int) -> None:
        self.queue_time.observe(time.monotonic() - arrival_s)
        self.num_prompt_tokens += num_tokens
        self.num_cached_tokens += num_cached_tokens

    def count_step(self, num_tokens: int, num_streams: int, num_stream_tokens: int) -> None:
        """A stream had a token in the step before, so it has waited since that one ended."""
        now_s = time.monotonic()
        if num_stream_tokens:
            gap_s = (now_s - self._last_step_s) * num_streams / num_stream_tokens
            self.inter_token_latency.observe(gap_s, num_stream_tokens)
        self.num_output_tokens += num_tokens
        self._last_step_s = now_s

    def count_drafts(self, num_streams: int, num_drafts: int, num_accepted: int) -> None:
        """While speculation is on, a stream's step is a verification, even of no draft."""
        self.num_verifications += num_streams
        self.num_drafts += num_drafts
        self.num_accepted_drafts += num_accepted

    def close_window(self) -> Rates:
        """The rates since the last call. A share of nothing stays as it was."""
        start, self._window_start = self._window_start, self._read_totals()
        span_s, prompt, cached, output, verifications, drafts, accepted = (
            now - then for now, then in zip(self._window_start, start, strict=True)
        )
        self.rates = Rates(
            prompt / span_s,
            output / span_s,
            cached / prompt if prompt else self.rates.cache_hit_rate,
            1 + accepted / verifications if verifications else self.rates.accept_length,
            accepted / drafts if drafts else self.rates.accept_rate,
        )
        return self.rates

    def _read_totals(self) -> Totals:
        return Totals(time.monotonic(), *(getattr(self, name) for name in Totals._fields[1:]))


@dataclass
class RequestStats:
    """What clients have been given. Each choice counts as a request, once it has ended."""

    num_requests: int = 0
    num_aborted: int = 0
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    time_to_first_token: Histogram = field(default_factory=Histogram)
    latency: Histogram = field(default_factory=Histogram)
