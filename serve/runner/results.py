"""From the device's record of accepted samples to a step's result."""

import numpy as np

from ops.tables import NO_TOKEN
from serve.plan import Ints, StepResult
from serve.runner.logprobs import LogprobQuery
from serve.runner.transfer import Download


def read_result(
    copies: Download, counts: Ints, logprobs: LogprobQuery | None, scores: LogprobQuery | None
) -> StepResult:
    """`copies` has what `accept_samples` left, and then any guesses of the drafter's.

    `counts` has each sampling row's nodes.
    """
    accepted, *guesses = (copy.numpy() for copy in copies.wait())
    nodes, samples = accepted.T.tolist()
    ends = counts.cumsum().tolist()
    roots = [0, *ends][: len(ends)]
    tokens = [samples[root:end] for root, end in zip(roots, ends, strict=True)]
    if NO_TOKEN in samples[: counts.sum()]:
        tokens = [[token for token in own if token != NO_TOKEN] for own in tokens]
    by_node = logprobs.read() if logprobs else {}
    by_row = {
        index: [by_node[node] for node in nodes[root : root + len(tokens[index])]]
        for index, root in enumerate(roots if by_node else ())
        if root in by_node
    }
    guessed = np.equal(guesses[0], accepted[roots[: len(guesses[0])], 1]) if guesses else None
    return StepResult(tokens, by_row, list(scores.read().values()) if scores else (), guessed)
