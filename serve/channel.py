"""How plans reach the followers, and how the followers sleep while there are none."""

import asyncio
from collections.abc import Awaitable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from serve.plan import Ints, StepPlan, decode, encode
from serve.worker import Worker

FRAME_SIZE = 4096  # integers in a plan's first broadcast, which has the length of any second one
FOREVER = timedelta(days=3650)


class Channel:
    """Numbers the plans and broadcasts them.

    `group` is a communicator that carries nothing else, or None for a single rank. `store` is a
    client that nothing else uses, since a client is locked while it waits.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        store: dist.Store | None,
        device: torch.device,
        worker: Worker,
    ) -> None:
        self.num_plans = 0
        self._group, self._store, self._device, self._worker = group, store, device, worker
        # On the compute stream, reading a plan would wait for the step before it.
        self._stream = torch.cuda.Stream(device) if group and device.type == "cuda" else None

    async def send(self, plan: StepPlan) -> StepPlan:
        self.num_plans += 1
        plan.number = self.num_plans
        if self._group:
            await self._worker.run(lambda: self._send(encode(plan)), is_quick=bool(self._stream))
        return plan

    async def receive(self) -> StepPlan:
        self.num_plans += 1
        plan = decode(await self._worker.run(self._receive))
        if plan.number != self.num_plans % 2**31:
            raise RuntimeError(
                f"the ranks are out of step: expected plan {self.num_plans}, got {plan.number}"
            )
        return plan

    async def wake_after(self, work: Awaitable[None]) -> None:
        """Rank 0's side of an idle plan."""
        await work
        if self._group and self._store:
            keys = [self._wake_key(rank) for rank in range(1, self._group.size())]
            await asyncio.to_thread(self._store.multi_set, keys, [""] * len(keys))

    async def sleep(self) -> None:
        """A follower's side of an idle plan. Waiting in a broadcast would spin, then time out."""
        assert self._group and self._store
        key = self._wake_key(self._group.rank())
        await asyncio.to_thread(self._store.wait, [key], FOREVER)
        await asyncio.to_thread(self._store.delete_key, key)

    def _wake_key(self, rank: int) -> str:
        return f"wake/{self.num_plans}/{rank}"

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
