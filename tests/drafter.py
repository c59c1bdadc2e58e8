"""A drafter that knows the answers, to send trees of unknown yield through the real step."""

import torch

from ops.tables import find_slots


class ScriptedDrafter:
    """Proposes a tree whose first branch is wrong, and whose second is right for a varying depth.

    root ─┬─ wrong ── the second token
          └─ the next token ─┬─ wrong
                             └─ the second token ── the third
    """

    max_width = 7
    PARENTS = (0, 0, 1, 2, 2, 5)

    def __init__(self, page_size, vocab_size):
        self.scripts = []  # each a prompt and its output
        self._page_size, self._vocab_size = page_size, vocab_size

    def propose(self, rows, tables):
        trees = [(self._draft(row, tables), self.PARENTS) for row in rows.tolist()]
        return rows.new_tensor(trees).transpose(0, 1).contiguous()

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
