"""NGRAM: drafts from the request's own prompt and output."""

import torch
from torch import Tensor

from ops.attention.interface import Spans
from ops.lookup import look_up_drafts
from serve.runner.drafters.interface import Drafter, Target
from serve.runner.transfer import upload


class NgramDrafter(Drafter):
    """Every rank has the same history, so each finds the same chain with no broadcast."""

    def __init__(self, target: Target) -> None:
        self._tables, self._page_size = target.table.rows, target.capacity.page_size
        self._tables.tree_parents[:, 1:] = torch.arange(target.capacity.max_width - 1)

    def look_ahead(self, streams: Spans) -> Tensor:
        rows = upload(streams.row.copy(), self._tables.pages.device)
        return look_up_drafts(rows, self._tables, self._page_size)
