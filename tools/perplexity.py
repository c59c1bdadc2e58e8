"""Print a model's perplexity on Python's help topics: python -m tools.perplexity [server flags]

It runs the engine in this process, on one device. The text comes with Python, so compare only
figures from one version of Python.
"""

import argparse
import math
import statistics
from array import array
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from launch.device import choose_device
from launch.world import read_world
from model.sharding import Shard
from serve.config import parse_config
from serve.download import find_folders
from serve.request import Output, Request, Sampling
from serve.runner.build import build_runner
from serve.runner.runner import Runner
from serve.scheduler.scheduler import Scheduler
from serve.source import read_model_config

SCORING = Sampling(max_tokens=1, temperature=0, top_logprobs=0, prompt_logprobs_start=1)


def cut_windows(tokens: list[int], length: int, count: int) -> list[list[int]]:
    """At most `count` that do not overlap, spread evenly over the text."""
    stride = max(len(tokens) // count, length)
    starts = range(0, len(tokens) - length + 1, stride)[:count]
    return [tokens[start : start + length] for start in starts]


def score(runner: Runner, windows: list[list[int]]) -> list[float]:
    """The logprob of each window's tokens but its first."""
    logprobs: list[float] = []

    def collect(output: Output) -> None:
        logprobs.extend(entry.chosen for entry in output.prompt_logprobs or ())

    scheduler = Scheduler(runner.capacity, runner.costs)
    for window in windows:
        scheduler.add(Request(array("i", window), SCORING, collect), 0)
    while plan := scheduler.plan():
        for request, output in scheduler.commit(runner.launch(plan).wait()):
            request.deliver(output)
    if len(logprobs) != sum(len(window) - 1 for window in windows):
        raise SystemExit("some windows were not scored: the model's output is not finite")
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, help="a file to use in place of the help topics")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=512)
    arguments, server_flags = parser.parse_known_args()
    config, world = parse_config(["--speculative-algorithm=NONE", *server_flags]), read_world()
    if world.size > 1 or arguments.windows < 1 or arguments.window_tokens < 2:
        parser.error("it needs one rank, and at least one window of two tokens")
    device = choose_device(config.device, world, config.base_gpu_id)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    folders = find_folders(config, may_download=True)
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(
        folders.tokenizer, trust_remote_code=config.trust_remote_code
    )
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    model = read_model_config(config, folders.model)
    runner = build_runner(config, model, folders.model, device, Shard())
    if arguments.window_tokens > (most := min(len(tokens), runner.capacity.max_length - 1)):
        parser.error(f"--window-tokens can be at most {most} with this text and this model")
    logprobs = score(runner, cut_windows(tokens, arguments.window_tokens, arguments.windows))
    print(f"Perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
