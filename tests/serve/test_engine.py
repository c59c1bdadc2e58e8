"""The engine under the step loop, on one rank."""

import asyncio
from array import array

import pytest
import torch
import torch.distributed as dist

from serve.channel import Channel
from serve.engine import BYTES_PER_REQUEST, Engine
from serve.loop import run_steps
from serve.plan import Kind, StepPlan, encode
from serve.request import Request, Sampling, Unavailable
from serve.scheduler.scheduler import Scheduler
from serve.worker import Worker
from tools.null_runner import NullRunner

CPU = torch.device("cpu")


def make_engine(**options):
    runner = NullRunner()
    return Engine(Scheduler(runner.capacity, runner.costs), **options)


def make_requests(count, length=3, deliver=print):
    return [
        Request(array("i", [1] * length), Sampling(max_tokens=5), deliver) for _ in range(count)
    ]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_loop_idles_serves_and_ends_after_a_drain(depth):
    async def scenario():
        engine, worker, outputs = make_engine(), Worker(CPU), []
        channel = Channel(None, dist.HashStore(), CPU, worker)
        loop = asyncio.create_task(run_steps(engine, channel, NullRunner(), worker, depth))
        await asyncio.sleep(0.02)
        assert (engine.is_idle, channel.num_plans) == (True, 1)
        engine.submit(make_requests(2, deliver=outputs.append))
        assert not engine.is_idle
        engine.drain()
        with pytest.raises(Unavailable, match="shutting down"):
            engine.submit(make_requests(1))
        await loop
        return outputs

    outputs = asyncio.run(scenario())
    assert sum(len(output.tokens) for output in outputs) == 10
    assert [output.finish.reason for output in outputs if output.finish] == ["length"] * 2


def test_a_drain_waits_for_an_update_of_the_weights(tmp_path):
    async def scenario():
        engine, runner, (request,) = make_engine(), NullRunner(), make_requests(1)
        engine.submit([request])
        in_flight = runner.launch(engine.plan())
        update = asyncio.create_task(engine.update_weights(tmp_path, abort_all=True))
        await asyncio.sleep(0)
        engine.drain()
        assert engine.plan().kind is Kind.IDLE
        engine.commit(in_flight.wait())
        assert (engine.plan().kind, engine.is_loading) == (Kind.LOAD, True)
        engine.finish_update(None)
        assert (await update, engine.is_loading, engine.plan().kind) == (None, False, Kind.STOP)

    asyncio.run(scenario())


def test_a_batch_that_overflows_the_queue_is_refused_whole():
    engine = make_engine(max_queued_requests=3)
    engine.submit(make_requests(2))
    with pytest.raises(Unavailable, match="queue is full"):
        engine.submit(make_requests(2))
    engine.submit(make_requests(1))
    assert engine.scheduler.num_waiting == 3


def test_the_default_queue_is_bounded_by_memory():
    engine = make_engine()
    for request in make_requests(10_000):
        engine.submit([request])
    small = make_engine(max_queued_bytes=10 * BYTES_PER_REQUEST)
    small.submit(make_requests(8))
    with pytest.raises(Unavailable):
        small.submit(make_requests(1, length=10_000))


def test_a_follower_notices_a_plan_out_of_sequence():
    async def receive(number):
        channel = Channel(None, dist.HashStore(), CPU, Worker(CPU))
        channel._receive = lambda: encode(StepPlan(Kind.IDLE, number))
        return await channel.receive()

    assert asyncio.run(receive(1)).kind is Kind.IDLE
    with pytest.raises(RuntimeError, match="out of step: expected plan 1, got 2"):
        asyncio.run(receive(2))
