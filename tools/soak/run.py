"""One soak of a running server, and its verdict."""

import asyncio
import time
from dataclasses import dataclass
from os import environ

import aiohttp

from serve.config import API_KEY_VARIABLE
from tools.soak.memory import MemoryLog
from tools.soak.reference import TOLERANCES, Reference
from tools.soak.traffic import Json, Tally, Traffic

REQUEST_TIMEOUT_S = 300
SETTLE_S = 10
NUM_MEMORY_SAMPLES = 40
SAMPLES_PER_LINE = 4
MAX_FAULTS_SHOWN = 5


@dataclass
class Outcome:
    info: Json
    tally: Tally
    growth_mib: dict[str, float]
    load: Json | None  # once the traffic has ended; None if the server no longer answers


async def soak(
    url: str, pid: int | None, duration_s: float, num_users: int, num_checks: int, seed: int
) -> Outcome:
    key = environ.get(API_KEY_VARIABLE)
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as http:
        info, tally = await _get(http, "/server_info"), Tally(num_checks)
        memory = MemoryLog(pid, has_gpu=pid is not None and info["device"] == "cuda")
        traffic, end_s = Traffic(http, info, tally, seed), time.monotonic() + duration_s
        watching = asyncio.create_task(_watch(memory, tally, duration_s))
        await asyncio.gather(*(traffic.run_user(end_s) for _ in range(num_users)))
        if not watching.cancel():
            watching.result()
        return Outcome(info, tally, memory.growth_mib(), await _settle(http))


def judge(outcome: Outcome, reference: Reference, max_growth_mib: float) -> bool:
    """Print the findings, and return whether all is well."""
    tally, load, tolerance = outcome.tally, outcome.load, TOLERANCES[outcome.info["dtype"]]
    errors = [reference.measure_error(answer) for answer in tally.samples]
    wrong = tally.wrong + [
        f"off by {error:.3g} in {len(answer.tokens)} tokens after a prompt of {len(answer.prompt)}"
        for answer, error in zip(tally.samples, errors, strict=True)
        if not error <= tolerance  # NaN is wrong too
    ]
    leaked = load and load["num_pages"] - load["num_free_pages"] - load["num_cached_pages"]
    growth = outcome.growth_mib
    findings = {
        "requests": ", ".join(f"{count} {kind}" for kind, count in tally.kinds.most_common()),
        "answers": f"{tally.num_answers}, of {tally.num_tokens} tokens",
        "preemptions": load["num_preemptions"] if load else "unknown",
        "checked": f"{len(errors)}, worst error {max(errors, default=0):.2g} of {tolerance}",
        "wrong answers": len(wrong),
        "lost requests": len(tally.lost),
        "leaked pages": leaked if load else "unknown",
        "memory growth": _format_sizes(growth, "+.1f") or "not measured",
    }
    for name, finding in findings.items():
        print(f"{name:15}{finding}")
    for fault in wrong[:MAX_FAULTS_SHOWN] + tally.lost[:MAX_FAULTS_SHOWN]:
        print(f"  {fault}")
    is_flat = max(growth.values(), default=0) <= max_growth_mib
    return bool(errors) and not wrong and not tally.lost and leaked == 0 and is_flat


async def _watch(memory: MemoryLog, tally: Tally, duration_s: float) -> None:
    start_s = time.monotonic()
    for index in range(NUM_MEMORY_SAMPLES):
        sizes = await asyncio.to_thread(memory.sample)
        if index % SAMPLES_PER_LINE == 0:
            progress = f"{time.monotonic() - start_s:6.0f} s {tally.kinds.total():8} requests"
            print(progress, _format_sizes(sizes, ".0f"), sep="   ", flush=True)
        await asyncio.sleep(duration_s / NUM_MEMORY_SAMPLES)


async def _settle(http: aiohttp.ClientSession) -> Json | None:
    """The server's load, once it has had time to let go of the last requests."""
    deadline_s = time.monotonic() + SETTLE_S
    try:
        while True:
            (load,) = (await _get(http, "/v1/loads"))["loads"]
            if not load["num_total_tokens"] or time.monotonic() > deadline_s:
                return load
            await asyncio.sleep(0.1)
    except (aiohttp.ClientError, TimeoutError):
        return None


async def _get(http: aiohttp.ClientSession, path: str) -> Json:
    async with http.get(path, raise_for_status=True) as reply:
        return await reply.json()


def _format_sizes(sizes_mib: dict[str, float], style: str) -> str:
    return ", ".join(f"{name}: {size:{style}} MiB" for name, size in sizes_mib.items())
