"""The logprobs at some of a step's positions, each as its row asks for them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from serve.plan import Ints
from serve.request import Logprobs
from serve.runner.table import RequestTable
from serve.runner.transfer import Download, upload

ROWS_AT_ONCE = 128  # bounds the memory of a log-softmax


class LogprobQuery(NamedTuple):
    """Logprobs on their way to the host."""

    keys: Ints
    num_top: Ints
    num_watched: Ints
    copies: Download  # of the chosen and watched logprobs, the top logprobs, and the top tokens

    def read(self) -> dict[int, Logprobs]:
        counts = self.keys.tolist(), self.num_top.tolist(), self.num_watched.tolist()
        columns = *counts, *map(Tensor.tolist, self.copies.wait())
        return {
            key: Logprobs(own[0], list(zip(tokens, values, strict=True))[:top], own[1 : 1 + count])
            for key, top, count, own, values, tokens in zip(*columns, strict=True)
        }


def compute_logprobs(
    keys: Ints,
    rows: Ints,
    slices: Iterable[Tensor],
    tokens: Tensor,
    table: RequestTable,
    is_invariant: bool,
) -> LogprobQuery:
    """Each position has a key, a row, logits in one of the slices, and its chosen token."""
    num_top, num_watched = table.top_logprobs[rows], table.num_watched[rows]
    settings, owners = table.settings, upload(rows, tokens.device)[:, None]
    entries = torch.arange(int(num_watched.max()), device=tokens.device)
    entries = entries + settings.num_biases[owners] + settings.num_stops[owners]
    wanted = torch.cat([tokens[:, None].clamp(min=0), settings.bias_tokens[owners, entries]], dim=1)
    parts, start, rank = [], 0, _rank_invariantly if is_invariant else _rank
    for logits in slices:
        logprobs, top = rank(logits, min(int(num_top.max()), logits.shape[1]))
        own = wanted[start : start + len(logits)].long()
        parts.append((logprobs.gather(1, own), logprobs.gather(1, top), top))
        start += len(logits)
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return LogprobQuery(keys, num_top, num_watched, Download(columns, tokens.device))


def _rank(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The logprobs, and the likeliest tokens."""
    logprobs = logits.log_softmax(dim=1)
    return logprobs, logprobs.topk(count).indices


def _rank_invariantly(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Torch sums a row in an order that follows its alignment, and leaves ties in any order."""
    logprobs = F.pad(logits, (0, -logits.shape[1] % 16), value=-torch.inf).log_softmax(dim=1)
    keys = logprobs.abs().view(torch.int32).long()  # the bits of a positive float rise with it
    keys <<= 32
    keys |= torch.arange(keys.shape[1], device=keys.device)
    return logprobs, keys.topk(count, largest=False).indices
