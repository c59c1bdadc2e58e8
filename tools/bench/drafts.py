"""What speculation gains on a trained model: one user, greedy, with prompts that mean something."""

import time
import tomllib
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from tools.bench.client import Client
from tools.bench.report import Figures

TASKS: dict[str, list[str]] = tomllib.loads(Path(__file__).with_name("tasks.toml").read_text())
MAX_TOKENS = 256


async def measure_drafts(client: Client, baseline: Client) -> dict[str, Figures]:
    """The servers take turns with each prompt, so that a machine's moods fall on both alike."""
    for server in (client, baseline):
        await server.call("/flush_cache")
    figures = {}
    for task, prompts in TASKS.items():
        ours, theirs = Counter[str](), Counter[str]()
        for prompt in tqdm(prompts, desc=task, leave=False, disable=None):
            ours.update(await _ask(client, prompt))
            theirs.update(await _ask(baseline, prompt))
        figures[task] = {
            "tokens": ours["tokens"],
            "tokens_per_step": round(ours["tokens"] / (ours["tokens"] - ours["accepted"]), 2),
            "accepted_share": round(ours["accepted"] / max(ours["drafts"], 1), 2),
            "ms_per_token": round(ours["ms"] / ours["tokens"], 1),
            "baseline_ms": round(theirs["ms"] / theirs["tokens"], 1),
            "gain": round(theirs["ms"] / theirs["tokens"] * ours["tokens"] / ours["ms"], 2),
        }
    return figures


async def _ask(client: Client, prompt: str) -> dict[str, int]:
    """The time is end to end, with the prompt."""
    chat = await client.call("/tokenize", {"messages": [{"role": "user", "content": prompt}]})
    sampling = {"temperature": 0, "max_new_tokens": MAX_TOKENS}
    start_s = time.perf_counter()
    reply = await client.call(
        "/generate", {"input_ids": chat["tokens"], "sampling_params": sampling}
    )
    return {
        "ms": round(1000 * (time.perf_counter() - start_s)),
        "tokens": reply["meta_info"]["completion_tokens"],
        "drafts": reply["meta_info"].get("spec_num_proposed_drafts", 0),
        "accepted": reply["meta_info"].get("spec_num_correct_drafts", 0),
    }
