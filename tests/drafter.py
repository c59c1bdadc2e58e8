"""A drafter that knows the answers, to send trees of unknown yield through the real step."""

import numpy as np
import torch

from ops.tables import find_slots
from serve.runner.drafters.interface import Drafter, Recipe, TreeShape


def draft_at_random(policy, rows, spare_slots, streams):
    """In place of `DraftPolicy.choose`, which goes by luck and timing: often all, or any number."""
    most = policy._capacity.max_width - 1
    counts = np.random.default_rng(streams.num_keys).integers(2 * most + 1, size=len(rows))
    return np.minimum(counts.clip(max=most), spare_slots).astype(np.int32)


class ScriptedDrafter(Drafter):
    """Proposes a tree whose first branch is wrong, and whose second is right for a varying depth.

    root ─┬─ wrong ── the second token
          └─ the next token ─┬─ wrong
                             └─ the second token ── the third
    """

    PARENTS = (0, 0, 1, 2, 2, 5)

    def __init__(self, target, scripts, vocab_size):
        """Each script is a prompt and its output."""
        self._tables, self._page_size = target.table.rows, target.capacity.page_size
        self.scripts, self._vocab_size = scripts, vocab_size
        self._tables.tree_parents[:, 1:] = torch.tensor(self.PARENTS)

    @classmethod
    def recipe(cls, scripts, vocab_size):
        return Recipe(TreeShape(3, 2, 7), lambda target: cls(target, scripts, vocab_size))

    def look_ahead(self, streams):
        for row in streams.row.tolist():
            self._tables.tree_tokens[row, 1:] = torch.tensor(self._draft(row, self._tables))

    def _draft(self, row, tables):
        keys = torch.arange(int(tables.lengths[row]), device=tables.lengths.device)
        slots = find_slots(tables.pages, row, keys, self._page_size)
        known = [*tables.history[slots].tolist(), int(tables.tree_tokens[row, 0])]
        script = next((script for script in self.scripts if script[: len(known)] == known), [])
        ahead = [*script[len(known) :], 1, 1, 1][:3]
        for depth in range(sum(known) % 4, 3):
            ahead[depth] = self._other_than(ahead[depth])
        first, second, third = ahead
        return self._other_than(first), first, second, self._other_than(second), second, third

    def _other_than(self, token):
        return (token + 1) % self._vocab_size
