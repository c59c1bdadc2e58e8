"""From what a step leaves on the device to its result."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ops.tables import NO_TOKEN
from serve.plan import Ints, StepResult
from serve.request import Logprobs
from serve.runner.table import RequestTable
from serve.runner.transfer import upload

ROWS_AT_ONCE = 128  # bounds the memory of a log-softmax


class LogprobQuery:
    """The logprobs at some positions, each as its row asks for them."""

    def __init__(self, rows: Ints, table: RequestTable) -> None:
        self._rows, self._table = rows, table
        self._num_top, self._num_watched = table.top_logprobs[rows], table.num_watched[rows]

    def compute(self, slices: Iterable[Tensor], tokens: Tensor) -> list[Tensor]:
        """From the positions' logits, a few at a time: the logprobs of `tokens` and of the watched
        tokens, the top logprobs, and the top tokens."""
        settings, rows = self._table.settings, upload(self._rows, tokens.device)[:, None]
        entries = torch.arange(self._num_watched.max(), device=tokens.device)
        entries = entries + settings.num_biases[rows] + settings.num_stops[rows]
        wanted = torch.cat([tokens[:, None].clamp(min=0), settings.bias_tokens[rows, entries]], 1)
        parts, start = [], 0
        for logits in slices:
            logprobs, own = logits.log_softmax(dim=1), wanted[start : start + len(logits)]
            top = logprobs.topk(min(int(self._num_top.max()), logits.shape[1]))
            parts.append((logprobs.gather(1, own.long()), *top))
            start += len(logits)
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def read(self, computed: list[Tensor]) -> list[Logprobs]:
        columns = self._num_top.tolist(), self._num_watched.tolist(), *map(Tensor.tolist, computed)
        return [
            Logprobs(own[0], list(zip(tokens, values, strict=True))[:num_top], own[1 : 1 + count])
            for num_top, count, own, values, tokens in zip(*columns, strict=True)
        ]


def read_result(
    accepted: Tensor, counts: Ints, logprobs: dict[int, Logprobs], guesses: Tensor | None
) -> StepResult:
    """`accepted` is as `accept_samples` leaves it, `counts` has each sampling row's nodes, and
    `logprobs` are by node."""
    nodes, samples = accepted.numpy().T.tolist()
    ends = counts.cumsum().tolist()
    roots = [0, *ends][: len(ends)]
    tokens = [samples[root:end] for root, end in zip(roots, ends, strict=True)]
    if NO_TOKEN in samples[: counts.sum()]:
        tokens = [[token for token in own if token != NO_TOKEN] for own in tokens]
    by_row = {
        index: [logprobs[node] for node in nodes[root : root + len(tokens[index])]]
        for index, root in enumerate(roots if logprobs else ())
        if root in logprobs
    }
    result = StepResult(tokens, by_row)
    if guesses is not None:
        result.guessed = np.equal(guesses.numpy(), accepted.numpy()[roots[: len(guesses)], 1])
    return result
