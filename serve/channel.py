"""How plans reach the followers, and how the followers sleep while there are none."""

from collections.abc import Awaitable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from launch.store import wait_for_key
from serve.plan import Ints, StepPlan, decode, encode
from serve.worker import Worker

FRAME_SIZE = 4096  # integers in a plan's first broadcast, which has the length of any second one


class Channel:
    """Numbers the plans and broadcasts them.

    `group` is a communicator that carries nothing else, or None for a single rank. `store` is a
    client that nothing else uses, since a client is locked while it waits.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        store: dist.Store,
        device: torch.device,
        worker: Worker,
    ) -> None:
        self.num_plans = 0  # counted once through, so a rank that is held up never looks ahead
        self._group, self._store, self._device, self._worker = group, store, device, worker
        # On the compute stream, reading a plan would wait for the step before it.
        self._stream = torch.cuda.Stream(device) if group and device.type == "cuda" else None

    async def send(self, plan: StepPlan) -> StepPlan:
        plan.number = self.num_plans + 1
        if self._group:
            await self._worker.run(lambda: self._send(encode(plan)), is_quick=bool(self._stream))
        self.num_plans += 1
        return plan

    async def receive(self) -> StepPlan:
        plan = decode(await self._worker.run(self._receive))
        self.num_plans += 1
        if plan.number != self.num_plans % 2**31:
            raise RuntimeError(
                f"the ranks are out of step: expected plan {self.num_plans}, got {plan.number}"
            )
        return plan

    async def wake_after(self, work: Awaitable[None]) -> None:
        """Rank 0's side of an idle plan."""
        await work
        if self._group:
            keys = [self._wake_key(rank) for rank in range(1, self._group.size())]
            await self._worker.run(partial(self._wake, keys))

    async def sleep(self) -> None:
        """A follower's side of an idle plan. Waiting in a broadcast would spin its GPU."""
        assert self._group
        await self._worker.run(partial(self._sleep, self._wake_key(self._group.rank())))

    def _wake_key(self, rank: int) -> str:
        return f"wake/{self.num_plans}/{rank}"

    def _wake(self, keys: list[str]) -> None:
        with suppress(dist.DistError):  # the store has gone, which wakes the followers too
            self._store.multi_set(keys, [""] * len(keys))  # type: ignore[attr-defined]

    def _sleep(self, key: str) -> None:
        with suppress(dist.DistError):
            wait_for_key(self._store, key)
            self._store.delete_key(key)

    def _send(self, flat: Ints) -> None:
        frames = np.pad(flat, (0, max(FRAME_SIZE - len(flat), 0)))
        with self._own_stream():
            tensor = torch.from_numpy(frames)
            if self._stream:
                tensor = tensor.pin_memory().to(self._device, non_blocking=True)
            self._broadcast(tensor[:FRAME_SIZE])
            if len(flat) > FRAME_SIZE:
                self._broadcast(tensor[FRAME_SIZE:])

    def _receive(self) -> Ints:
        flat = self._receive_frame(FRAME_SIZE)
        if flat[0] > FRAME_SIZE:
            return np.concatenate([flat, self._receive_frame(int(flat[0]) - FRAME_SIZE)])
        return flat

    def _receive_frame(self, size: int) -> Ints:
        with self._own_stream():
            frame = torch.empty(size, dtype=torch.int32, device=self._device)
            self._broadcast(frame)
            return frame.cpu().numpy()

    def _broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, src=0, group=self._group)

    def _own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
