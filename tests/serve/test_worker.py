import asyncio
import threading

import pytest
import torch

from serve.worker import Worker


def test_a_quick_call_runs_on_the_loop_unless_it_would_overtake_another():
    async def scenario():
        worker, gate = Worker(torch.device("cpu")), threading.Event()
        worker.run(gate.wait)
        behind = worker.run(threading.current_thread, is_quick=True)
        gate.set()
        return await behind, await worker.run(threading.current_thread, is_quick=True)

    behind, alone = asyncio.run(scenario())
    assert behind is not alone is threading.current_thread()


def test_nothing_runs_after_a_failure():
    async def scenario():
        worker, calls = Worker(torch.device("cpu")), []
        for call in (lambda: 1 / 0, lambda: calls.append(1)):
            with pytest.raises(ZeroDivisionError):
                await worker.run(call)
        return calls

    assert asyncio.run(scenario()) == []
