"""How models mark their reasoning, and where a prompt leaves it."""

import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from serve.text.reader import Malformed, Reader, Reading, Sink

NEWLINES = re.compile(r"\n*")


class ReasoningFormat(Struct, frozen=True):
    opener: str = "<think>"
    closer: str = "</think>"
    is_implied: bool = False  # the output begins as reasoning, with or without the opener


# By the names of --reasoning-parser. Without it, the first whose closer the template mentions.
REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "qwen3-thinking": ReasoningFormat(is_implied=True),
    "deepseek-r1": ReasoningFormat(is_implied=True),
}


class Reasoning(Struct, frozen=True):
    """The reasoning that an output may begin with."""

    format: ReasoningFormat
    is_open: bool  # no opener is needed
    is_continued: bool = False  # the prompt holds its first words

    def read_opening(self, reader: Reader) -> Reading[bool]:
        """Tell if there is any reasoning."""
        if self.is_continued:
            return True
        return bool((yield from reader.accept(self.format.opener))) or self.is_open

    def read_body(self, reader: Reader, sink: Sink) -> Reading[None]:
        if not self.is_continued:
            yield from drop_newlines(reader)
        yield from reader.pass_prose((self.format.closer,), sink)
        yield from reader.drop(self.format.closer)

    def read_verbatim(self, reader: Reader, sink: Sink) -> Reading[None]:
        """Pass on any reasoning as it was written, with its markers."""
        if self.is_open or (yield from reader.accept(self.format.opener)):
            with suppress(Malformed):
                yield from reader.read_until(self.format.closer, sink=sink)
                yield from reader.accept(self.format.closer)
            sink(reader.release())


class ReasoningCounter:
    """For an output that is not parsed: counts its tokens up to and with the closer."""

    def __init__(self, closer: str) -> None:
        self.num_tokens = 0
        self._closer, self._tail = closer.encode(), b""

    def add(self, tokens: Iterable[bytes]) -> None:
        for token in tokens:
            if self._closer in self._tail:
                return
            self._tail = self._tail[-len(self._closer) :] + token
            self.num_tokens += 1


def detect_reasoning_format(template: str) -> str | None:
    return next((name for name, own in REASONING_FORMATS.items() if own.closer in template), None)


def expect_reasoning(format: ReasoningFormat, prompt_end: str, begun: str) -> Reasoning | None:
    """What can follow a prompt. `begun` is what it holds of a turn that is continued."""
    prompt_end = prompt_end.rstrip()
    if prompt_end.endswith(format.opener):
        return Reasoning(format, is_open=True)
    if begun:
        is_open = begun.rfind(format.opener) > begun.rfind(format.closer)
        return Reasoning(format, is_open=True, is_continued=True) if is_open else None
    return None if prompt_end.endswith(format.closer) else Reasoning(format, format.is_implied)


def drop_newlines(reader: Reader) -> Reading[None]:
    yield from reader.read_while(NEWLINES)
    reader.release()
