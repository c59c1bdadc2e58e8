"""Stop strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """The strings that end a text. None is empty."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = sorted(strings)
        self.initials = frozenset(string[0] for string in self._strings)

    def find(self, text: str) -> tuple[int, str] | None:
        """The stop that starts first in `text`, and where."""
        present = list(filter(text.__contains__, self._strings))
        return min((text.find(string), string) for string in present) if present else None

    def measure(self, text: str) -> tuple[int, bool]:
        """How much of `text` surely precedes any stop, and if a stop follows that."""
        if self.initials.isdisjoint(text):
            return len(text), False
        found = self.find(text)
        return (found[0], True) if found else (self.find_unfinished(text), False)

    def find_unfinished(self, text: str) -> int:
        """Where the longest tail starts that more text could make a stop; else the text's end."""
        for start, letter in enumerate(text):
            if letter in self.initials:
                tail = text[start:]
                index = bisect_left(self._strings, tail + "\0")
                if index < len(self._strings) and self._strings[index].startswith(tail):
                    return start
        return len(text)


class StopScanner:
    """Passes one text on up to its first stop, holding back whatever may turn out to be one."""

    __slots__ = ("_stops", "held", "matched", "trimmed")

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self.held = ""
        self.matched: str | None = None
        self.trimmed = ""  # what of the match has been left out of the text

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now known to precede any stop."""
        text = self.held + piece
        if self._stops.initials.isdisjoint(text):
            return text
        if may_stop and (found := self._stops.find(text)):
            end, self.matched = found
            self.held, self.trimmed = "", self.matched
            return text[:end]
        end = self._stops.find_unfinished(text)
        self.held = text[end:]
        return text[:end]
