"""Outputs on their way from the scheduler to the clients."""

import asyncio
from collections import OrderedDict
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
        self._pending: OrderedDict[Request, tuple[int, Output]] = OrderedDict()  # with its step
        self._num_steps = 0

    def post(self, outputs: list[tuple[Request, Output]]) -> None:
        self._num_steps += 1
        if outputs and not self._pending:
            asyncio.get_running_loop().call_soon(self._deliver_slice)
        for request, output in outputs:
            _, earlier = self._pending.setdefault(request, (self._num_steps, output))
            if earlier is not output:
                earlier.tokens += output.tokens
                earlier.finish = output.finish
                if earlier.logprobs is not None:
                    earlier.logprobs += output.logprobs or []

    async def deliver_until(self, is_due: Callable[[], bool]) -> None:
        """Let deliveries run until none is left, or other work is due and none is overdue."""
        await asyncio.sleep(0)
        while self._pending and (self._is_overdue() or not is_due()):
            await asyncio.sleep(0)

    def _is_overdue(self) -> bool:
        step, _ = next(iter(self._pending.values()))
        return self._num_steps - step + 1 >= MAX_LAG_STEPS

    def _deliver_slice(self) -> None:
        if len(self._pending) > SLICE_SIZE:
            asyncio.get_running_loop().call_soon(self._deliver_slice)
        for _ in range(min(len(self._pending), SLICE_SIZE)):
            request, (_, output) = self._pending.popitem(last=False)
            request.deliver(output)
