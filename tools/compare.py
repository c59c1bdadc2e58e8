"""Compare a running server with Transformers' batched generate: greedy tokens, and speed.

Give the server and this command the same model and dtype. They take turns on the machine.
"""

import argparse
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from serve.config import Config
from serve.download import cap_hub_timeout

Tokens = list[list[int]]


def ask_server(url: str, num_tokens: int, prompts: Tokens) -> Tokens:
    def complete(prompt: list[int]) -> list[int]:
        body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
        data = json.dumps(body | {"repetition_penalty": 1, "return_token_ids": True}).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", data) as response:
            return list(json.load(response)["choices"][0]["token_ids"])

    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(complete, prompts))


def ask_transformers(model: Any, num_tokens: int, prompts: Tokens) -> Tokens:
    inputs = torch.tensor(prompts, device=model.device)
    settings = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": []}
    outputs = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=num_tokens, **settings
    )
    return list(outputs[:, inputs.shape[1] :].tolist())


def timed(ask: Callable[[Tokens], Tokens], prompts: Tokens) -> tuple[float, Tokens]:
    start = time.perf_counter()
    outputs = ask(prompts)
    return time.perf_counter() - start, outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--model-path", default=Config.model_path)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cap_hub_timeout()
    model = AutoModelForCausalLM.from_pretrained(options.model_path, dtype=options.dtype)
    contenders = {
        "Server": partial(ask_server, options.url, options.output_tokens),
        "Transformers": partial(ask_transformers, model.to(options.device), options.output_tokens),
    }

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    num_equal, ids = 0, range(model.config.vocab_size)
    for _ in range(options.rounds):  # new prompts each time, so that none is cached
        prompts = [random.choices(ids, k=options.prompt_tokens) for _ in range(options.requests)]
        outputs = []
        for name, ask in contenders.items():
            elapsed_s, tokens = timed(ask, prompts)
            seconds[name].append(elapsed_s)
            outputs.append(tokens)
        num_equal += sum(ours == theirs for ours, theirs in zip(*outputs, strict=True))
    for name, times in seconds.items():
        print(f"{name:13}{statistics.median(times):7.2f} s")
    print(f"{num_equal} of {options.rounds * options.requests} outputs are the same")


if __name__ == "__main__":
    main()
