"""What speculation gains on a trained model: one user, greedy, with prompts that mean something."""

import time
import tomllib
from pathlib import Path

from tools.bench.client import Client
from tools.bench.report import Figures

TASKS: dict[str, list[str]] = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text())
MAX_TOKENS = 256


async def measure_drafts(client: Client) -> dict[str, Figures]:
    """The times are end to end, with the prompts. The cache is flushed first."""
    await client.call("/flush_cache")
    return {task: await _measure(client, prompts) for task, prompts in TASKS.items()}


async def _measure(client: Client, prompts: list[str]) -> Figures:
    start, replies = time.perf_counter(), []
    for prompt in prompts:
        chat = await client.call("/tokenize", {"messages": [{"role": "user", "content": prompt}]})
        sampling = {"temperature": 0, "max_new_tokens": MAX_TOKENS}
        body = {"input_ids": chat["tokens"], "sampling_params": sampling}
        replies.append((await client.call("/generate", body))["meta_info"])
    wall_s = time.perf_counter() - start
    num_tokens = sum(reply["completion_tokens"] for reply in replies)
    num_accepted = sum(reply.get("spec_num_correct_drafts", 0) for reply in replies)
    num_drafts = sum(reply.get("spec_num_proposed_drafts", 0) for reply in replies)
    return {
        "wall_s": round(wall_s, 2),
        "tokens": num_tokens,
        "tokens_per_step": round(num_tokens / (num_tokens - num_accepted), 2),
        "drafts": num_drafts,
        "accepted": num_accepted,
    }
