"""A job's time in the engine."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from serve.api.choice import Choice
from serve.api.errors import ApiError
from serve.api.job import Job
from serve.api.served import ServedModel
from serve.request import Output, Request, Unavailable

log = logging.getLogger(__name__)

FAILURE_STATUS = {"error": 500, "unavailable": 503}


class Generation:
    """Entering submits the job's requests. Leaving, for any reason, aborts those that remain."""

    def __init__(self, model: ServedModel, job: Job, rids: Sequence[tuple[str, ...]] = ()) -> None:
        prompts = (prompt for prompt in job.prompts for _ in range(job.n))
        self.choices = [Choice(i, prompt, job, model.tokenizer) for i, prompt in enumerate(prompts)]
        self.on_news: Callable[[Choice], None] | None = None  # called in the step's own callback
        self._engine, self._n, self._rids = model.engine, job.n, rids
        self._running: dict[Choice, Request] = {}
        self._ended = asyncio.Event()
        self._error: ApiError | None = None

    def __enter__(self) -> Self:
        requests = {c: self._make_request(c) for c in self.choices if not c.finish_reason}
        try:
            self._engine.submit(list(requests.values()))
        except Unavailable as error:
            raise ApiError(503, str(error)) from None
        self._running = requests
        if not requests:
            self._ended.set()
        return self

    def __exit__(self, *exception: object) -> None:
        self.on_news = None
        self._end()

    async def wait(self) -> ApiError | None:
        """Wait until all choices have finished, or return the first failure, which ends them."""
        await self._ended.wait()
        return self._error

    def _make_request(self, choice: Choice) -> Request:
        deliver = partial(self._deliver, choice)
        prompt, rids = choice.prompt, self._rids[choice.index] if self._rids else ()
        return Request(prompt.tokens, prompt.sampling, deliver, choice.index % self._n, rids)

    def _deliver(self, choice: Choice, output: Output) -> None:
        if choice not in self._running:
            return
        if output.finish and output.finish.reason in FAILURE_STATUS:
            self._fail(ApiError(FAILURE_STATUS[output.finish.reason], output.finish.message))
            return
        try:
            choice.add(output)
            if self.on_news:
                self.on_news(choice)
        except Exception:  # the step's other outputs are waiting behind this one
            log.exception("A request's output could not be rendered")
            self._fail(ApiError(500, "the output could not be rendered"))
            return
        if choice.finish_reason:
            self._engine.abort(self._running.pop(choice))  # it knows nothing of stop strings
            if not self._running:
                self._end()

    def _fail(self, error: ApiError) -> None:
        self._error = error
        self._end()

    def _end(self) -> None:
        for request in self._running.values():
            self._engine.abort(request)
        self._running.clear()
        self._ended.set()
