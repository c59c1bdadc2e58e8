"""The real scheduler and runner in the test's own process, with two steps in flight."""

import random
from array import array
from collections import deque
from dataclasses import dataclass, field

import torch

from model.sharding import Shard
from serve.config import Config
from serve.request import Request, Sampling
from serve.runner.build import build_runner
from serve.scheduler.scheduler import Scheduler
from serve.startup import read_model_config

CPU = torch.device("cpu")


@dataclass
class Reply:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    yields: list = field(default_factory=list)
    num_cached_tokens: int = 0
    finish: object = None

    def add(self, output):
        self.tokens += output.tokens
        self.logprobs += output.logprobs or []
        self.yields.append(len(output.tokens))
        self.num_cached_tokens, self.finish = output.num_cached_tokens, output.finish


class Offline:
    def __init__(self, folder, device=CPU, drafter=None, shard=None, **options):
        config = Config(**{"dtype": "float32", "max_total_tokens": 4096} | options)
        model = read_model_config(config, folder)
        self.runner = build_runner(config, model, folder, device, shard or Shard(), drafter)
        self.runner.cache.fill_(torch.nan)  # whatever reads an unwritten slot is found out
        self.scheduler = Scheduler(
            self.runner.capacity,
            self.runner.costs,
            conservativeness=config.schedule_conservativeness,
        )
        self.plans = []

    def generate(self, prompts, settings):
        """`settings` is one Sampling, or one for each prompt."""
        settings = settings if isinstance(settings, list) else [settings] * len(prompts)
        replies = [Reply(prompt) for prompt in prompts]
        for reply, sampling in zip(replies, settings, strict=True):
            key = random.Random(sampling.seed or 0).getrandbits(64)
            self.scheduler.add(Request(array("i", reply.prompt), sampling, reply.add), key)
        in_flight = deque()
        while (plan := self.scheduler.plan()) or in_flight:
            if plan:
                self.plans.append(plan)
                in_flight.append(self.runner.launch(plan))
            if len(in_flight) == 2 or not plan:
                for request, output in self.scheduler.commit(in_flight.popleft().wait()):
                    request.deliver(output)
        assert self.scheduler.pool.num_available == self.runner.capacity.num_pages
        return replies


def greedy(max_tokens, **settings):
    return Sampling(max_tokens=max_tokens, temperature=0, top_logprobs=5, **settings)


def random_prompts(lengths, vocab_size=320, prefix=(), seed=0):
    rng = random.Random(seed)
    return [[*prefix, *rng.choices(range(1, vocab_size), k=length)] for length in lengths]
