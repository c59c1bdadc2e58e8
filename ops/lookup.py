"""Drafts that need no model: what followed a request's last tokens when they occurred before."""

import torch
from torch import Tensor

from ops.dispatch import accelerated
from ops.tables import RowTables, find_slots

MAX_MATCH = 16  # tokens


@accelerated
def look_up_drafts(rows: Tensor, tables: RowTables, page_size: int) -> Tensor:
    """Fill the rows' trees from the latest of the longest matches. Returns their first drafts.

    A continuation that reaches the end of the text repeats, as the text itself would.
    """
    reach = torch.arange(MAX_MATCH, device=rows.device)
    offsets = torch.arange(tables.tree_tokens.shape[1] - 1, device=rows.device)
    for row, length in zip(rows, tables.lengths[rows].tolist(), strict=True):
        slots = find_slots(tables.pages, row, torch.arange(length, device=rows.device), page_size)
        text = torch.cat([tables.history[slots], tables.tree_tokens[row, None, 0]])
        ends = (text[:-1] == text[-1]).nonzero()
        agrees = text[(ends - reach).clamp(min=0)] == text[(length - reach).clamp(min=0)]
        sizes = (agrees & (ends >= reach)).cumprod(dim=1).sum(dim=1)
        end = int((sizes * length + ends[:, 0]).max()) % length if len(ends) else 0
        tables.tree_tokens[row, 1:] = text[end + 1 + offsets % (length - end)]
    return tables.tree_tokens[rows, 1]
