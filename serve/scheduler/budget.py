"""How much prompt work joins a step, judged by the step's predicted time."""

import math
from bisect import bisect_left
from typing import NamedTuple

from serve.plan import StepCosts

MAX_SLOWDOWN = 2.2  # of a step, against what its streams would take alone
MIN_CHUNK = 16  # tokens that prompts get however costly they are, so that none starves
PROMPT_URGENCY = 4.0  # a step of waiting for a first token weighs as much as this many later ones


class Streams(NamedTuple):
    num_rows: int
    num_tokens: int
    num_keys: int  # read by their attention; a shared prefix counts once
    num_shared_keys: int  # attended to besides, as part of a prefix that another stream reads


class Backlog(NamedTuple):
    num_prompts: int
    num_tokens: int
    context: int  # tokens before the next chunk of the first prompt


class Budget(NamedTuple):
    """Prompt tokens, and the pairs of such a token and a key that attention may score."""

    num_tokens: int
    num_pairs: float = math.inf

    def chunk(self, context: int, remaining: int) -> int:
        """The width of the largest affordable chunk."""
        width = min(self.num_tokens, remaining)
        if count_pairs(width, context) <= self.num_pairs:
            return width
        return int(math.sqrt(context * context + 2 * max(self.num_pairs, 0)) - context)

    def after(self, context: int, width: int) -> "Budget":
        return Budget(self.num_tokens - width, self.num_pairs - count_pairs(width, context))


def count_pairs(width: int, context: int) -> float:
    return width * (context + width / 2)


def predict_ms(costs: StepCosts, streams: Streams) -> float:
    """The time of a step that has only these streams."""
    products_ms = costs.step_ms[bisect_left(costs.sizes, streams.num_tokens)]
    return products_ms + streams.num_keys * costs.read_ms + streams.num_shared_keys * costs.pair_ms


def prompt_budget(costs: StepCosts, streams: Streams, backlog: Backlog, max_chunk: int) -> Budget:
    """Choose the chunk size that gets through the backlog at the least cost to everyone.

    Small chunks ride almost free in a step that is bound by reading the weights, but they keep the
    prompts waiting for more steps. Large ones slow every stream.
    """
    if not streams.num_rows:
        return Budget(max_chunk)

    def products_ms(width: int) -> float:
        return costs.step_ms[bisect_left(costs.sizes, streams.num_tokens + width)]

    bare_ms = products_ms(0)
    alone_ms = predict_ms(costs, streams)
    spare_ms = (MAX_SLOWDOWN - 1) * alone_ms
    wait_ms = PROMPT_URGENCY * alone_ms * backlog.num_prompts / streams.num_rows

    def spare_pairs(width: int) -> float:
        return (spare_ms - (products_ms(width) - bare_ms)) / costs.pair_ms

    def total_ms(width: int) -> float:
        num_steps, rest = divmod(backlog.num_tokens, width)
        last_ms = products_ms(rest) - bare_ms + wait_ms if rest else 0
        return num_steps * (products_ms(width) - bare_ms + wait_ms) + last_ms

    most = min(backlog.num_tokens, max_chunk)
    least = min(MIN_CHUNK, most)
    widths = [least]
    for size in costs.sizes[bisect_left(costs.sizes, streams.num_tokens + least) :]:
        width = min(size - streams.num_tokens, most)
        affordable = Budget(width, spare_pairs(width)).chunk(backlog.context, width)
        widths.append(max(affordable, least))
        if affordable < width or width == most:
            break
    best = min(reversed(widths), key=total_ms)
    return Budget(best, max(spare_pairs(best), count_pairs(least, backlog.context)))
