"""What an assistant's turn consists of."""

from itertools import groupby
from typing import Literal

from msgspec import Struct

# The text of a "call" is the tool's name. The "arguments" after it add up to a JSON object.
Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(Struct, gc=False):
    kind: Kind
    text: str

    @property
    def next_kind(self) -> Kind:
        """Of the parts that continue this one."""
        return "arguments" if self.kind == "call" else self.kind


def join_parts(parts: list[Part]) -> list[Part]:
    """Join neighbours of one kind. Calls are never neighbours: each has arguments."""
    if len(parts) < 2:
        return parts
    runs = groupby(parts, lambda part: part.kind)
    return [Part(kind, "".join(part.text for part in run)) for kind, run in runs]
