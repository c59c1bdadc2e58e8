"""Rank 0's CPU time for each streamed token: HTTP, text, scheduling and the step loop together."""

import asyncio
import time
from collections.abc import Sequence
from random import Random

import numpy as np

from tools.bench.client import Client, Stream, connect
from tools.bench.null_server import NullServer
from tools.bench.report import Figures, summarize, take_medians
from tools.bench.routes import ROUTES, Route
from tools.bench.workloads import SAMPLED, Group, Job, words

EARLY, LATE = (0.15, 0.35), (0.65, 0.85)  # shares of a run's tokens, clear of its start and end
SAMPLE_INTERVAL_S = 0.05


async def measure_cpu(
    server: NullServer, routes: Sequence[str], num_streams: int, num_tokens: int, num_rounds: int
) -> dict[str, Figures]:
    """Medians over rounds in which the routes take turns, so that noise falls on all alike."""
    rng = Random(0)
    runs: dict[str, list[Figures]] = {name: [] for name in ("completions", *routes)}
    async with connect(server.url) as client:
        for name in runs:
            await client.run([Group([Job("warm", 2)], 1)], "warm-up", ROUTES[name])
        for _ in range(num_rounds):
            for name, own in runs.items():
                jobs = [Job(words(rng, 32, 96), num_tokens) for _ in range(num_streams)]
                group = Group(jobs, num_streams, SAMPLED)
                own.append(await _measure(client, server, ROUTES[name], group))
                base_us = runs["completions"][-1]["cpu_us_per_token"]
                own[-1]["vs_completions"] = own[-1]["cpu_us_per_token"] / base_us
    return take_medians(runs)


async def _measure(client: Client, server: NullServer, route: Route, group: Group) -> Figures:
    samples = [_sample(server)]
    running = asyncio.create_task(client.run([group], route.path, route))
    while not running.done():
        await asyncio.wait([running], timeout=SAMPLE_INTERVAL_S)
        samples.append(_sample(server))
    return summarize_cpu(running.result(), samples)


def summarize_cpu(streams: list[Stream], samples: list[tuple[float, float]]) -> Figures:
    """`samples` pair the time with the server's CPU time, from before the streams to after them.

    More than one token per read means that the streams fell behind, which makes tokens cheaper.
    """
    times_s, cpu_s = zip(*samples, strict=True)
    arrivals = np.concatenate([stream.arrivals for stream in streams])
    num_tokens = sum(stream.num_tokens for stream in streams)

    def cost_us(first: float, last: float) -> float:
        start_s, end_s = np.interp(np.quantile(arrivals, [first, last]), times_s, cpu_s)
        return float(1e6 * (end_s - start_s) / (num_tokens * (last - first)))

    return {
        "cpu_us_per_token": 1e6 * (cpu_s[-1] - cpu_s[0]) / num_tokens,
        "early_us": cost_us(*EARLY),
        "late_us": cost_us(*LATE),
        "tokens_per_read": summarize(streams)["tokens_per_read"],
    }


def _sample(server: NullServer) -> tuple[float, float]:
    return time.perf_counter(), server.cpu_s
