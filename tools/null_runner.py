"""A runner that computes nothing, for testing and timing everything around the model."""

import time

import numpy as np

from serve.plan import Capacity, PendingStep, StepCosts, StepPlan, StepResult
from serve.request import Logprobs

ROOMY = Capacity(num_rows=2048, num_pages=65536, page_size=16, max_length=32768, max_chunk=8192)
WORDS = range(1000, 3000)  # whole printable words in a benchmark shape's vocabulary


class NullRunner:
    """Yields one of `tokens` for each sampling row, chosen by the request's key and position.

    Each step takes `step_s` on an imaginary device that runs one step at a time.
    """

    def __init__(self, capacity: Capacity = ROOMY, step_s: float = 0.0, tokens: range = WORDS):
        self.capacity = capacity
        self.costs = StepCosts([capacity.max_step_tokens], [max(1000 * step_s, 1.0)], 1e-9, 1e-9)
        self._step_s = step_s
        self._tokens = np.array(tokens)
        self._keys = np.zeros(capacity.num_rows, np.int64)
        self._top_logprobs = np.full(capacity.num_rows, -1)
        self._busy_until = 0.0

    def launches_quickly(self, plan: StepPlan) -> bool:
        return True

    def launch(self, plan: StepPlan) -> PendingStep:
        self._keys[plan.admissions["row"]] = plan.admissions["key_low"]
        self._top_logprobs[plan.admissions["row"]] = plan.admissions["top_logprobs"]
        rows = plan.rows[: plan.num_sampling]
        draws = self._keys[rows["row"]] + (rows["length"] + rows["width"]) * np.int64(7919)
        tokens = self._tokens[draws % len(self._tokens)]
        num_tops = self._top_logprobs[rows["row"]]
        done = self._busy_until = max(self._busy_until, time.monotonic()) + self._step_s

        def wait() -> StepResult:
            if (remaining_s := done - time.monotonic()) > 0:
                time.sleep(remaining_s)
            asking = np.flatnonzero(num_tops >= 0).tolist()
            logprobs = {i: [self._logprobs(int(tokens[i]), int(num_tops[i]))] for i in asking}
            return StepResult(tokens[:, None].tolist(), logprobs)

        return PendingStep(lambda: time.monotonic() >= done, wait)

    def _logprobs(self, chosen: int, num_top: int) -> Logprobs:
        others = [token for token in self._tokens[:num_top].tolist() if token != chosen]
        ranked = [chosen, *others][:num_top]
        return Logprobs(-1.0, [(token, -1.0 - rank) for rank, token in enumerate(ranked)])
