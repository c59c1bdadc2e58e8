"""Users who send every kind of request, and a tally of what came back."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import aiohttp

Json = dict[str, Any]

ROUTE = "/v1/completions"
MAX_LENGTH = 2048
NUM_PREFIXES = 4
WEIGHTS = {"short": 8, "long": 2, "shared": 6, "disconnect": 3, "bad": 2}


@dataclass
class Answer:
    prompt: list[int]
    is_greedy: bool
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, choice: Json) -> None:
        self.tokens += choice["token_ids"]
        self.logprobs += choice["logprobs"]["token_logprobs"]
        self.finish_reason = choice["finish_reason"]


@dataclass
class Tally:
    max_samples: int
    kinds: Counter[str] = field(default_factory=Counter)
    num_answers: int = 0
    num_tokens: int = 0
    samples: list[Answer] = field(default_factory=list)  # drawn evenly from the whole run
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)

    def add(self, answer: Answer, rng: random.Random) -> None:
        self.num_answers += 1
        self.num_tokens += len(answer.tokens)
        if len(self.samples) < self.max_samples:
            self.samples.append(answer)
        elif (index := rng.randrange(self.num_answers)) < self.max_samples:
            self.samples[index] = answer


class Lost(Exception):
    """A good request got an error in place of its answer."""


class Traffic:
    def __init__(self, http: aiohttp.ClientSession, info: Json, tally: Tally, seed: int) -> None:
        self._http, self._tally = http, tally
        self._rng = random.Random(seed)
        self._vocab_size, self._context_length = info["vocab_size"], info["context_length"]
        self._length = min(self._context_length, MAX_LENGTH)
        self._prefixes = [self._draw_tokens(1 / 8, 1 / 2) for _ in range(NUM_PREFIXES)]

    async def run_user(self, end_s: float) -> None:
        """Send one request after another until that time, or until one is lost."""
        while time.monotonic() < end_s:
            (kind,) = self._rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            self._tally.kinds[kind] += 1
            try:
                await self._send(kind)
            except (Lost, aiohttp.ClientError, TimeoutError) as error:
                self._tally.lost.append(f"a {kind} request: {error!r}")
                return

    async def _send(self, kind: str) -> None:
        if kind == "bad":
            await self._send_bad_request()
        elif kind == "disconnect":
            await self._hang_up(self._draw_body(self._rng.choice(["short", "long", "shared"])))
        else:
            await self._complete(self._draw_body(kind))

    async def _complete(self, body: Json) -> None:
        answers = [Answer(body["prompt"], body["temperature"] == 0) for _ in range(body["n"])]
        async with self._http.post(ROUTE, json=body) as reply:
            text = await reply.text()
        events = text.replace("data: ", "").split("\n\n")[:-2] if body["stream"] else [text]
        if reply.status != 200:
            raise Lost(f"status {reply.status}: {text}")
        for event in map(json.loads, events):
            if "error" in event:
                raise Lost(event["error"])
            for choice in event["choices"]:
                answers[choice["index"]].add(choice)
        for answer in answers:
            if (len(answer.tokens), answer.finish_reason) == (body["max_tokens"], "length"):
                self._tally.add(answer, self._rng)
            else:
                ending = f"{len(answer.tokens)} with finish_reason {answer.finish_reason}"
                self._tally.wrong.append(f"asked for {body['max_tokens']} tokens, got {ending}")

    async def _hang_up(self, body: Json) -> None:
        """Leave after 1 ms to 3 s, which may be in the queue, in the prompt or in the output."""
        patience_s = 10 ** self._rng.uniform(-3, 0.5)
        request = asyncio.create_task(self._complete(body))
        await asyncio.wait([request], timeout=patience_s)
        if not request.cancel():
            request.result()

    async def _send_bad_request(self) -> None:
        mistakes: list[tuple[str, object]] = [
            ("prompt", []),
            ("prompt", [1, self._vocab_size]),
            ("prompt", [1] * (self._context_length + 1)),
            ("logit_bias", {"-1": 1}),
            ("stop_token_ids", [self._vocab_size]),
            ("temperature", float("nan")),
            ("max_tokens", "many"),
            ("n", 10**9),
        ]
        name, value = self._rng.choice(mistakes)
        async with self._http.post(ROUTE, json=self._draw_body("short") | {name: value}) as reply:
            if reply.status != 400 or (await reply.json())["param"] != name:
                self._tally.wrong.append(f"a bad {name} got {reply.status}: {await reply.text()}")

    def _draw_body(self, kind: str) -> Json:
        rng = self._rng
        prompt = self._draw_tokens(1 / 2, 7 / 8) if kind == "long" else self._draw_tokens(0, 1 / 32)
        if kind == "shared":
            prefix = rng.choice(self._prefixes)
            prompt = prefix[: rng.choice([None, rng.randrange(len(prefix))])] + prompt
        return {
            "prompt": prompt,
            "max_tokens": rng.randint(1, self._length // rng.choice([8, 64])),
            "n": rng.choice([1, 1, 1, 3]),
            "temperature": rng.choice([0, 0.7, 1.5]),
            "top_p": rng.choice([1, 0.9]),
            "repetition_penalty": 1,
            "stream": rng.random() < 0.7,
            "logprobs": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }

    def _draw_tokens(self, least: float, most: float) -> list[int]:
        """The bounds are shares of the greatest length."""
        count = max(1, int(self._rng.uniform(least, most) * self._length))
        return self._rng.choices(range(self._vocab_size), k=count)
