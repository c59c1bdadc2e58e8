"""The step loop of every rank."""

import asyncio
from collections import deque
from functools import partial
from typing import Protocol

from serve.channel import Channel
from serve.engine import Engine
from serve.plan import Capacity, Kind, PendingStep, StepCosts, StepPlan
from serve.worker import Worker


class StepRunner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def costs(self) -> StepCosts: ...

    def launches_quickly(self, plan: StepPlan) -> bool: ...

    def launch(self, plan: StepPlan) -> PendingStep: ...


async def run_steps(
    engine: Engine | None, channel: Channel, runner: StepRunner, worker: Worker, depth: int
) -> None:
    """Run until a plan says stop, with up to `depth` steps in flight. Rank 0 has the engine."""
    in_flight: deque[asyncio.Future[PendingStep]] = deque()
    while True:
        plan = await (channel.send(engine.plan()) if engine else channel.receive())
        if plan.kind is Kind.STEP:
            launch = partial(runner.launch, plan)
            in_flight.append(worker.run(launch, is_quick=runner.launches_quickly(plan)))
        while len(in_flight) >= (depth if plan.kind is Kind.STEP else 1):
            is_done, wait = await in_flight.popleft()
            if engine:
                await engine.outbox.deliver_until(is_done)
            result = wait() if is_done() else await worker.wait(wait)
            if engine:
                engine.commit(result)
        if engine and in_flight:
            await engine.linger()
        if plan.kind is Kind.STOP:
            return
        if plan.kind is Kind.IDLE:
            await (channel.wake_after(engine.wait_for_work()) if engine else channel.sleep())
