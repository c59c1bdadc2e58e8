"""A job's time in the engine."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from serve.api.choice import Choice
from serve.api.errors import ApiError, BadField
from serve.api.job import Job
from serve.api.served import ServedModel
from serve.grammar.constraint import GrammarConstraint
from serve.grammar.lark import GrammarError
from serve.request import Output, Request, Unavailable
from serve.stats import RequestStats

log = logging.getLogger(__name__)

FAILURE_STATUS = {"error": 500, "unavailable": 503}


class Generation:
    """Entering submits the job's requests. Leaving, for any reason, aborts those that remain.

    Any thread may make one. All else belongs to the loop.
    """

    __slots__ = ("_ended", "_engine", "_error", "_running", "_stats", "choices", "job", "on_news")

    def __init__(self, model: ServedModel, job: Job, stats: RequestStats | None = None) -> None:
        prompts = (prompt for prompt in job.prompts for _ in range(job.n))
        self.choices = [Choice(i, prompt, job, model.tokenizer) for i, prompt in enumerate(prompts)]
        self.on_news: Callable[[Choice], None] | None = None  # called in the step's own callback
        self.job, self._engine = job, model.engine
        self._stats = stats or RequestStats()
        self._running: dict[Choice, Request] = {}
        self._ended = asyncio.Event()
        self._error: ApiError | None = None

    def __enter__(self) -> Self:
        requests = {c: self._make_request(c) for c in self.choices}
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

    async def complete(self) -> None:
        """Run the job to its end, or raise its first failure."""
        with self:
            if error := await self.wait():
                raise error

    def _make_request(self, choice: Choice) -> Request:
        job, prompt, rules = self.job, choice.prompt, choice.prompt.rules
        return Request(
            prompt.tokens,
            rules.adapt(prompt.sampling) if rules else prompt.sampling,
            partial(Generation._deliver, self, choice),
            choice.index % job.n,
            job.rids[choice.index] if job.rids else (),
            job.priority,
            job.cache_salt,
            GrammarConstraint(rules) if rules else None,
        )

    def _deliver(self, choice: Choice, output: Output) -> None:
        if choice.is_retired:
            return
        if output.finish and output.finish.reason in FAILURE_STATUS:
            self._fail(ApiError(FAILURE_STATUS[output.finish.reason], output.finish.message))
            return
        if output.tokens and not choice.num_tokens:
            self._stats.time_to_first_token.observe(self._measure_age_s(choice))
        try:
            choice.add(output)
            if self.on_news:
                self.on_news(choice)
        except GrammarError as error:
            self._fail(BadField("stop_regex", str(error)))
            return
        except Exception:  # the step's other outputs are waiting behind this one
            log.exception("A request's output could not be rendered")
            self._fail(ApiError(500, "the output could not be rendered"))
            return
        if choice.finish_reason:
            self._retire(choice)
            if not self._running:
                self._end()

    def _fail(self, error: ApiError) -> None:
        self._error = error
        self._end()

    def _end(self) -> None:
        for choice in list(self._running):
            self._retire(choice)
        self._ended.set()

    def _retire(self, choice: Choice) -> None:
        choice.is_retired = True
        stats = self._stats
        stats.num_requests += 1
        stats.num_prompt_tokens += len(choice.prompt.tokens)
        stats.num_cached_tokens += choice.num_cached_tokens
        stats.num_output_tokens += choice.num_tokens
        if choice.finish_reason in (None, "abort"):
            stats.num_aborted += 1
        else:
            stats.latency.observe(self._measure_age_s(choice))
        self._engine.abort(self._running.pop(choice))  # it knows nothing of stop strings

    def _measure_age_s(self, choice: Choice) -> float:
        return time.monotonic() - self._running[choice].arrival_s
