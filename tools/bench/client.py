"""Sends jobs to a server and notes when their text arrives."""

import asyncio
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
from tqdm import tqdm

from tools.bench.routes import Route, choose_route
from tools.bench.workloads import Group, Job

TOKEN_COUNT = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')
NUM_KEPT_READS = 8  # enough for a stream's last events
TIMEOUT_S = 300


class BenchError(Exception):
    """The run cannot give valid figures. The message says why."""


@dataclass
class Stream:
    num_tokens: int
    sent: float
    arrivals: list[float]  # of the reads that carried text


@dataclass
class Client:
    http: aiohttp.ClientSession
    model: str
    max_length: int | None  # of a prompt with its output, if the server tells

    async def run(
        self, groups: list[Group], title: str, route: Route | None = None
    ) -> list[Stream]:
        """Run the groups side by side. A request that fails, or has another length, fails all.

        Without a `route`, ids go to completions and text to chat.
        """
        streams = []

        async def user(group: Group, jobs: Iterator[Job]) -> None:
            await asyncio.sleep(group.delay_s)
            for job in jobs:
                own = route or choose_route(job.prompt)
                streams.append(await self._complete(own, job, group.sampling))
                progress.update()

        num_jobs = sum(len(group.jobs) for group in groups)
        with tqdm(
            desc=title, total=num_jobs, unit="request", leave=False, disable=None
        ) as progress:
            try:
                async with asyncio.TaskGroup() as users:
                    for group in groups:
                        jobs = iter(group.jobs)
                        for _ in range(group.num_users):
                            users.create_task(user(group, jobs))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return streams

    async def call(self, route: str, body: object = None) -> Any:
        """Post a body, and return the reply's JSON if it has any."""
        async with self.http.post(route, json=body) as reply:
            return await reply.json() if reply.content_type == "application/json" else None

    async def _complete(self, route: Route, job: Job, sampling: Mapping[str, object]) -> Stream:
        body = route.make_body(job.prompt, job.num_output_tokens, dict(sampling))
        body |= {"model": self.model, "stream": True}
        reads: deque[bytes] = deque(maxlen=NUM_KEPT_READS)
        sent, arrivals, has_text = time.perf_counter(), [], route.has_text
        async with self.http.post(route.path, json=body) as reply:
            # Events are not parsed: the client must stay cheaper than the server it measures.
            async for data in reply.content.iter_any():
                if has_text(data):
                    arrivals.append(time.perf_counter())
                reads.append(data)
        tail = b"".join(reads)
        if _count_tokens(tail) != job.num_output_tokens:
            ending = tail[-400:].decode(errors="replace").strip()
            raise BenchError(f"asked for {job.num_output_tokens} tokens; the reply ended: {ending}")
        # No read carries text if every token is unprintable.
        return Stream(job.num_output_tokens, sent, arrivals or [time.perf_counter()])


def _count_tokens(tail: bytes) -> int | None:
    """The length that a stream reported last."""
    counts = TOKEN_COUNT.findall(tail)
    return int(counts[-1]) if counts else None


async def _refuse_errors(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise BenchError(f"{reply.url} answered {reply.status}: {await reply.text()}")


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Client]:
    try:
        async with aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            raise_for_status=_refuse_errors,
        ) as http:
            async with http.get("/v1/models") as reply:
                card = (await reply.json())["data"][0]
            yield Client(http, card["id"], card.get("max_model_len"))
    except aiohttp.ClientError as error:
        raise BenchError(f"{url}: {error}") from error
    except TimeoutError as error:
        raise BenchError(f"{url}: a request took more than {TIMEOUT_S} s") from error
