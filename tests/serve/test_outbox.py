import asyncio
from array import array

from serve.outbox import MAX_LAG_STEPS, Outbox
from serve.request import Finish, Logprobs, Output, Request, Sampling

NUM_STEPS = 12


def deliver_steps(num_streams, is_due):
    """What each stream receives, and the most steps by which any delivery was late."""
    received, lags, step = [[] for _ in range(num_streams)], [], 0

    def request(outputs):
        def deliver(output):
            outputs.append(output)
            lags.append(step - output.tokens[0])

        return Request(array("i", [1]), Sampling(max_tokens=NUM_STEPS), deliver)

    async def run():
        nonlocal step
        outbox, requests = Outbox(), list(map(request, received))
        for step in range(NUM_STEPS):
            finish = Finish("length") if step == NUM_STEPS - 1 else None
            outbox.post([(r, Output([step], [Logprobs(-step, [])], 0, finish)) for r in requests])
            await outbox.deliver_until(is_due)
        await outbox.deliver_until(lambda: False)

    asyncio.run(run())
    return received, max(lags)


def test_each_token_goes_alone_while_there_is_time():
    received, lag = deliver_steps(500, is_due=lambda: False)
    assert lag == 0
    assert {len(outputs) for outputs in received} == {NUM_STEPS}


def test_streams_that_are_behind_get_everything_in_fewer_outputs():
    received, lag = deliver_steps(500, is_due=lambda: True)
    assert 0 < lag < MAX_LAG_STEPS
    for outputs in received:
        assert len(outputs) < NUM_STEPS
        assert [token for output in outputs for token in output.tokens] == [*range(NUM_STEPS)]
        assert [-entry.chosen for o in outputs for entry in o.logprobs] == [*range(NUM_STEPS)]
        assert [bool(output.finish) for output in outputs][::-1].index(True) == 0
