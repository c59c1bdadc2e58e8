"""Rank 0's CPU time for each streamed token: HTTP, text, scheduling and the step loop together."""

import time
from random import Random

import psutil

from tools.bench.client import Client, connect
from tools.bench.null_server import NullServer
from tools.bench.report import Figures, summarize
from tools.bench.workloads import Group, Job, datagen


async def measure_cpu(server: NullServer, num_streams: int) -> dict[str, Figures]:
    """Run `datagen` on each route. More than one token per read means that streams fell behind."""
    (ids,) = datagen(Random(0), num_streams)
    (words,) = datagen(Random(1), num_streams)
    routes = {"completions": ids, "chat": words._replace(jobs=list(map(_as_text, words.jobs)))}
    process = psutil.Process(server.pid)
    async with connect(server.url) as client:
        return {name: await _measure(client, process, name, each) for name, each in routes.items()}


async def _measure(client: Client, server: psutil.Process, route: str, group: Group) -> Figures:
    await client.run([Group([Job(group.jobs[0].prompt[:8], 2)], 1)], "warm-up")
    before, client_before = server.cpu_times(), time.process_time()
    streams = await client.run([group], route)
    after, client_s = server.cpu_times(), time.process_time() - client_before
    user_s, system_s = after.user - before.user, after.system - before.system
    num_tokens = sum(stream.num_tokens for stream in streams)
    return {
        "cpu_us_per_token": round(1e6 * (user_s + system_s) / num_tokens, 1),
        "of_which_system": round(1e6 * system_s / num_tokens, 1),
        "client_us_per_token": round(1e6 * client_s / num_tokens, 1),
        "tokens_per_read": summarize(streams)["tokens_per_read"],
    }


def _as_text(job: Job) -> Job:
    """A message with a word of three letters, and so one token, for each of the job's ids."""
    words = ("".join(chr(ord("a") + int(digit)) for digit in str(id_)[-3:]) for id_ in job.prompt)
    return Job(" ".join(words), job.num_output_tokens)
