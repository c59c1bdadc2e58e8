"""How long /health waits while rank 0 takes in the heaviest loads that it allows."""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from statistics import median
from urllib.parse import urlsplit

from tools.bench.client import connect
from tools.bench.features import take_turns
from tools.bench.report import Figures
from tools.bench.workloads import Group

INTERVAL_S = 0.01


async def measure_probes(url: str, names: Sequence[str], num_rounds: int) -> dict[str, Figures]:
    async def measure(name: str, groups: list[Group]) -> Figures:
        with _probing(url) as waits_ms:
            await client.run(groups, name)
        return {"median_ms": median(waits_ms), "longest_ms": max(waits_ms)}

    async with connect(url) as client:
        return await take_turns(measure, names, num_rounds)


@contextmanager
def _probing(url: str) -> Iterator[list[float]]:
    """Fills its list at the end. Probes come from a process that the client's work cannot delay."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    prober = context.Process(target=_probe, args=(url, theirs), daemon=True)
    prober.start()
    theirs.close()
    waits_ms: list[float] = []
    with ours:
        ours.recv()
        yield waits_ms
        ours.send("stop")
        waits_ms += ours.recv()
    prober.join()


def _probe(url: str, pipe: Connection) -> None:
    server, waits_ms = HTTPConnection(urlsplit(url).netloc), list[float]()
    server.connect()
    pipe.send("ready")
    while not waits_ms or not pipe.poll(INTERVAL_S):
        start_s = time.perf_counter()
        server.request("GET", "/health")
        server.getresponse().read()
        waits_ms.append(1000 * (time.perf_counter() - start_s))
    pipe.send(waits_ms)
