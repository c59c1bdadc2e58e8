"""Outputs on their way from the scheduler to the clients."""

import asyncio
from collections import deque
from collections.abc import Callable

from serve.request import Output, Request

SLICE_SIZE = 32  # deliveries between two turns of the event loop
MAX_LAG_STEPS = 4


class Outbox:
    """Delivers in slices, so that the next step can be launched in between.

    Every output goes out by itself while the process keeps up with the GPU. When it cannot, the GPU
    does not wait: a stream that is behind gets its pending tokens as one output.
    """

    def __init__(self) -> None:
        self._pending: dict[Request, Output] = {}
        self._slices: deque[tuple[int, list[Request]]] = deque()  # of those, each with its step
        self._num_steps = 0

    def post(self, outputs: list[tuple[Request, Output]]) -> None:
        self._num_steps += 1
        new = []
        for request, output in outputs:
            earlier = self._pending.setdefault(request, output)
            if earlier is output:
                new.append(request)
                continue
            earlier.tokens += output.tokens
            earlier.finish = output.finish
            if earlier.logprobs is not None:
                earlier.logprobs += output.logprobs or []
        if new and not self._slices:
            asyncio.get_running_loop().call_soon(self._deliver_slice)
        for start in range(0, len(new), SLICE_SIZE):
            self._slices.append((self._num_steps, new[start : start + SLICE_SIZE]))

    async def deliver_until(self, is_due: Callable[[], bool]) -> None:
        """Let deliveries run until none is left, or other work is due and none is overdue."""
        await asyncio.sleep(0)
        while self._slices and (self._is_overdue() or not is_due()):
            await asyncio.sleep(0)

    def _is_overdue(self) -> bool:
        step, _ = self._slices[0]
        return self._num_steps - step + 1 >= MAX_LAG_STEPS

    def _deliver_slice(self) -> None:
        _, requests = self._slices.popleft()
        if self._slices:
            asyncio.get_running_loop().call_soon(self._deliver_slice)
        for request in requests:
            request.deliver(self._pending.pop(request))
