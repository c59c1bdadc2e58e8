"""The requests that have no seat."""

from bisect import bisect_left, insort
from collections import OrderedDict

from serve.scheduler.sequence import Sequence


class WaitingLine:
    """Ordered by priority, and then by arrival."""

    def __init__(self) -> None:
        self.num_sequences = self.num_tokens = 0
        self._lines: dict[int, OrderedDict[Sequence, int]] = {}  # with the tokens counted
        self._priorities: list[int] = []  # ascending

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.request.priority, ())

    def find_first(self, may_be_new: bool) -> Sequence | None:
        """Those that have started are at the front of their priority's line."""
        heads = (next(iter(self._lines[priority])) for priority in reversed(self._priorities))
        return next((head for head in heads if may_be_new or head.has_started), None)

    def add(self, sequence: Sequence, *, at_front: bool = False) -> None:
        if (priority := sequence.request.priority) not in self._lines:
            self._lines[priority] = OrderedDict()
            insort(self._priorities, priority)
        self._lines[priority][sequence] = len(sequence.tokens)
        self._lines[priority].move_to_end(sequence, last=not at_front)
        self.num_sequences += 1
        self.num_tokens += len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        priority = sequence.request.priority
        self.num_tokens -= self._lines[priority].pop(sequence)
        if not self._lines[priority]:
            del self._lines[priority], self._priorities[bisect_left(self._priorities, priority)]
        self.num_sequences -= 1
