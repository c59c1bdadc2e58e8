"""The reference workloads.

Prompts are random token ids and every output length is forced, so two servers do the same work
whatever their weights. Published figures depend on the order of the random draws here.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from random import Random
from typing import NamedTuple

PROMPT_IDS = range(1000, 30000)
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}  # longer than any output
AS_PEOPLE = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}
}


class Job(NamedTuple):
    prompt: list[int] | str  # token ids go to the completions route, text to the chat route
    num_output_tokens: int


class Group(NamedTuple):
    """Users who take jobs from one queue, each starting the next when its last has ended."""

    jobs: list[Job]
    num_users: int
    sampling: Mapping[str, object] = GREEDY
    delay_s: float = 0.0


Workload = Callable[[Random], list[Group]]


def tokens(rng: Random, low: int, high: int | None = None) -> list[int]:
    return rng.choices(PROMPT_IDS, k=rng.randint(low, high or low))


def words(rng: Random, low: int, high: int | None = None) -> str:
    """Each has three letters, and so is one token of a shape's vocabulary."""
    digits = (str(id_)[-3:] for id_ in tokens(rng, low, high))
    return " ".join("".join(chr(ord("a") + int(digit)) for digit in word) for word in digits)


def single(rng: Random) -> list[Group]:
    """One user at a time."""
    return [Group([Job(tokens(rng, 512), 256) for _ in range(4)], 1)]


def chat(rng: Random) -> list[Group]:
    """32 users, unrelated prompts, sampled."""
    jobs = [Job(tokens(rng, 256, 1792), rng.randint(64, 448)) for _ in range(128)]
    return [Group(jobs, 32, SAMPLED)]


def datagen(rng: Random, num_users: int = 512) -> list[Group]:
    """Bulk generation: short prompts, 512 at once, sampled."""
    jobs = [Job(tokens(rng, 32, 96), rng.randint(64, 448)) for _ in range(2 * num_users)]
    return [Group(jobs, num_users, SAMPLED)]


def prefix(rng: Random) -> list[Group]:
    """256 questions at once about one 16k-token document."""
    document = tokens(rng, 16384)
    return [Group([Job(document + tokens(rng, 16, 48), 128) for _ in range(256)], 256)]


def stall(rng: Random) -> list[Group]:
    """16 users read their streams while six 16k-token prompts arrive."""
    readers = [Job(tokens(rng, 256), 384) for _ in range(16)]
    long_prompts = [Job(tokens(rng, 16384), 1) for _ in range(6)]
    return [Group(readers, 16), Group(long_prompts, 2, delay_s=0.5)]


def agents(rng: Random) -> list[Group]:
    """Eight agents, ten turns each: a growing cached history, short replies."""
    system = tokens(rng, 4096)
    scripts = [[tokens(rng, 64, 448) for _ in range(10)] for _ in range(8)]
    return [Group([Job(system + past, 48) for past in accumulate(turns)], 1) for turns in scripts]


def long(rng: Random) -> list[Group]:
    """One user with a 30k-token prompt."""
    return [Group([Job(tokens(rng, 30000), 256)], 1)]


def crowd(rng: Random) -> list[Group]:
    """Bulk generation, 2,048 at once."""
    return datagen(rng, 2048)


def constrained(rng: Random) -> list[Group]:
    """`chat`, with every reply held to a JSON schema."""
    return [group._replace(sampling=SAMPLED | AS_PEOPLE) for group in chat(rng)]


def neighbours(rng: Random) -> list[Group]:
    """`chat`, with the replies of half of the users held to that schema."""
    ((jobs, num_users, *_),) = chat(rng)
    halves = (jobs[::2], SAMPLED), (jobs[1::2], SAMPLED | AS_PEOPLE)
    return [Group(own, num_users // 2, sampling) for own, sampling in halves]


def warm_up(rng: Random) -> list[Group]:
    """Untimed, and one group after the other."""
    burst = [Job(tokens(rng, 32, 2048), 16) for _ in range(48)]
    return [Group(burst, 48, SAMPLED), Group([Job(tokens(rng, 9000), 8)], 1)]


DEFAULTS: tuple[Workload, ...] = (single, chat, datagen, prefix, stall, agents)
WORKLOADS = {each.__name__: each for each in (*DEFAULTS, long, crowd, constrained, neighbours)}


def draw(workload: Workload, seed: int) -> list[Group]:
    return workload(Random(f"{workload.__name__}{seed}"))
