"""From the device's record of accepted samples to a step's result."""

import numpy as np
import torch
from torch import Tensor

from ops.tables import NO_TOKEN
from serve.plan import Ints, StepResult
from serve.request import Logprobs
from serve.runner.transfer import upload

ROWS_AT_ONCE = 128  # bounds the memory of a log-softmax


class LogprobQuery:
    """The logprobs of the nodes whose rows ask for them."""

    def __init__(self, num_top: Ints) -> None:
        """`num_top` is -1 for the other nodes."""
        self._nodes, self._num_top = np.flatnonzero(num_top >= 0), num_top

    def keep(self, logits: Tensor) -> None:
        """Copy their logits, before penalties change them."""
        self._index = upload(self._nodes, logits.device)
        self._logits = logits[self._index]

    def compute(self, samples: Tensor) -> list[Tensor]:
        """The samples' logprobs, the top logprobs and the top tokens."""
        num_top = min(int(self._num_top.max()), self._logits.shape[1])
        chosen = samples[self._index, None].clamp(min=0).long()
        slices = []
        for logits, tokens in zip(
            self._logits.split(ROWS_AT_ONCE), chosen.split(ROWS_AT_ONCE), strict=True
        ):
            logprobs = logits.log_softmax(dim=1)
            slices.append((logprobs.gather(1, tokens)[:, 0], *logprobs.topk(num_top)))
        del self._logits
        return [torch.cat(column) for column in zip(*slices, strict=True)]

    def read(self, computed: list[Tensor]) -> dict[int, Logprobs]:
        """By node."""
        columns = self._nodes.tolist(), *(tensor.tolist() for tensor in computed)
        return {
            node: Logprobs(chosen, list(zip(tokens, values, strict=True))[: self._num_top[node]])
            for node, chosen, values, tokens in zip(*columns, strict=True)
        }


def read_result(accepted: Tensor, counts: Ints, logprobs: dict[int, Logprobs]) -> StepResult:
    """`accepted` is as `accept_samples` leaves it, and `counts` has each sampling row's nodes."""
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
    return StepResult(tokens, by_row)
