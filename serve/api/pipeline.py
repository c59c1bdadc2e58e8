"""From a request's body to its reply, with all long work kept off the loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from aiohttp import web
from msgspec.json import encode

from serve.api import limits
from serve.api.connection import EventStream, read_body
from serve.api.errors import BadField
from serve.api.generate import NATIVE_NAMES
from serve.api.generate_reply import GenerateReply
from serve.api.generation import Generation
from serve.api.job import Job
from serve.api.parsing import parse
from serve.api.route import Body, Reply
from serve.api.served import ServedModel
from serve.api.tokens import DetokenizeBody, TokenizeBody
from serve.stats import RequestStats

T = TypeVar("T")
Conversion = type[TokenizeBody] | type[DetokenizeBody]

# Up to these sizes the work takes a millisecond at most, and stays on the loop.
MAX_INLINE_BODY_BYTES = 2**18
MAX_INLINE_TEXT_BYTES = 1024
MAX_INLINE_LOGPROBS = 256
NUM_TEXT_THREADS = 4
REQUESTS_PER_TURN = 16  # of the loop, so that steps are launched in the midst of a burst


class Pipeline:
    def __init__(self) -> None:
        self.stats = {is_streamed: RequestStats() for is_streamed in (False, True)}
        # Not the loop's default executor: a step's result must never queue behind a long text.
        self._threads = ThreadPoolExecutor(NUM_TEXT_THREADS, "text")
        self._turnstile = asyncio.Semaphore(REQUESTS_PER_TURN)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def convert(
        self, request: web.Request, conversion: Conversion, model: ServedModel
    ) -> web.Response:
        data = await read_body(request)
        is_long = len(data) > MAX_INLINE_TEXT_BYTES
        body = await self._run(lambda: encode(parse(data, conversion).answer(model)), is_long)
        return web.Response(body=body, content_type="application/json")

    async def generate(
        self, request: web.Request, body_type: type[Body], model: ServedModel
    ) -> web.StreamResponse:
        job, reply = await self._translate(await read_body(request), body_type, model)
        rids = reply.rids if isinstance(reply, GenerateReply) else ()
        generation = Generation(model, job, rids, self.stats[reply.is_streamed])
        if reply.is_streamed:
            with generation:
                return await EventStream(request, generation, reply).run()
        _check_kept_logprobs(job, NATIVE_NAMES["max_tokens"] if rids else "max_tokens")
        await generation.complete()
        is_long = sum(c.num_logprobs for c in generation.choices) > MAX_INLINE_LOGPROBS
        body = await self._run(partial(reply.whole, generation.choices), is_long)
        return web.Response(body=body, content_type="application/json")

    async def _translate(
        self, data: bytes, body_type: type[Body], model: ServedModel
    ) -> tuple[Job, Reply]:
        async with self._turnstile:
            await asyncio.sleep(0)
        is_long = len(data) > MAX_INLINE_BODY_BYTES
        body = await self._run(partial(parse, data, body_type), is_long)
        is_long |= len(data) > MAX_INLINE_TEXT_BYTES and body.needs_tokenizer
        return await self._run(partial(body.translate, model), is_long)

    async def _run(self, call: Callable[[], T], is_long: bool) -> T:
        return await asyncio.wrap_future(self._threads.submit(call)) if is_long else call()


def _check_kept_logprobs(job: Job, field: str) -> None:
    """A reply that is not streamed holds all of its logprobs until it ends."""
    samplings = [prompt.sampling for prompt in job.prompts]
    counts = [s.max_tokens * (1 + s.top_logprobs) for s in samplings if s.top_logprobs is not None]
    if job.n * sum(counts) > limits.MAX_KEPT_LOGPROBS:
        too_many = f"allows over {limits.MAX_KEPT_LOGPROBS} logprobs in one reply"
        raise BadField(field, f"{too_many}; lower it, or stream")
