"""Growing trees of drafts from a draft model's logits.

Plain torch on every device. No shape depends on a value, so it fits in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ops.sampling import gumbel
from ops.tables import Places, SamplingTables

NUM_CANDIDATES = 32  # the likeliest tokens, among which a node's children are chosen


class Trees(NamedTuple):
    """Each row's best nodes, best first, so any prefix is a tree. All are [num_rows, max_width]."""

    tokens: Tensor
    parents: Tensor
    scores: Tensor  # the log of the chance that a node is reached; minus infinity for a filler


def choose_children(
    logits: Tensor, token_ids: Tensor, places: Places, settings: SamplingTables, count: int
) -> tuple[Tensor, Tensor]:
    """The tokens and the logprobs, both [num_tokens, count]. `token_ids` names the logits.

    The draft is sampled as the model will be, with the same noise, which makes the two agree
    more often than their likeliest tokens would.
    """
    values, columns = logits.topk(min(NUM_CANDIDATES, logits.shape[1]))
    tokens, rows = token_ids[columns], places.row[:, None]
    temperature, top_k = settings.temperature[rows], settings.top_k[rows]
    scaled = values / temperature
    chances = scaled.softmax(dim=1)
    is_kept = chances.cumsum(dim=1) - chances < settings.top_p[rows]
    is_kept &= (torch.arange(values.shape[1], device=rows.device) < top_k) | (top_k == 0)
    noise = gumbel(
        settings.key_low[rows], settings.key_high[rows], places.position[:, None], tokens
    )
    drawn = torch.where(is_kept, scaled + noise, -torch.inf)
    logprobs, best = torch.where(temperature > 0, drawn, values).log_softmax(dim=1).topk(count)
    return tokens.gather(1, best), logprobs.nan_to_num(-torch.inf, 0, -torch.inf)


def grow_trees(
    trees: Trees, rows: Tensor, nodes: Tensor, tokens: Tensor, logprobs: Tensor
) -> Tensor:
    """Offer children to some nodes, and keep each tree's best. A row of -1 is padding.

    rows, nodes: [num_tokens]
    tokens, logprobs: [num_tokens, num_children]
    returns: [num_rows, max_width], the place that each node's parent had before
    """
    (num_rows, width), count = trees.tokens.shape, tokens.shape[1]
    new_tokens = tokens.new_zeros((num_rows + 1, width, count))
    new_scores = logprobs.new_full((num_rows + 1, width, count), -torch.inf)
    new_tokens[rows, nodes] = tokens
    new_scores[rows, nodes] = trees.scores[rows, nodes, None] + logprobs
    new_parents = torch.arange(width * count, device=rows.device).expand(num_rows, -1) // count

    # No child beats its parent, and the sort is stable, so parents stay before their children.
    scores = torch.cat([trees.scores, new_scores[:-1].flatten(1)], dim=1)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    kept = order[:, :width]
    parents = torch.cat([trees.parents, new_parents], dim=1).gather(1, kept)
    is_real = scores[:, :width] > -torch.inf
    parents *= is_real
    # A filler hangs from the node before it, so that a chain stays a chain.
    previous = (torch.arange(width, device=rows.device) - 1).clamp(min=0)
    trees.tokens.copy_(torch.cat([trees.tokens, new_tokens[:-1].flatten(1)], dim=1).gather(1, kept))
    trees.parents.copy_(torch.where(is_real, order.argsort(dim=1).gather(1, parents), previous))
    trees.scores.copy_(scores[:, :width])
    return parents
