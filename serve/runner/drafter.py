"""What the runner asks of a source of draft tokens."""

from typing import Protocol

from torch import Tensor

from ops.tables import RowTables


class Drafter(Protocol):
    max_width: int  # of a tree, its root included

    def propose(self, rows: Tensor, tables: RowTables) -> Tensor:
        """The drafts after each row's root: [2, num_rows, max_width - 1], tokens then parents.

        The root is node 0, and a parent precedes its children, so that any prefix is a tree too.
        Called on rank 0 after each step; it must not make the host wait for the device.
        """
