"""Splits an assistant's turn into reasoning, content and tool calls, as its text arrives."""

from contextlib import suppress
from functools import partial

from msgspec import Struct

from serve.text.parts import Kind, Part, join_parts
from serve.text.reader import Malformed, Reader, Reading
from serve.text.reasoning import Reasoning, drop_newlines
from serve.text.tools.calls import Calls, EnoughCalls, Toolset


class Syntax(Struct, frozen=True):
    """What an output may hold besides content."""

    reasoning: Reasoning | None
    tools: Toolset | None
    streams_reasoning: bool = True
    separates_reasoning: bool = True  # or else it is content, though never a call

    @property
    def needs_parser(self) -> bool:
        return bool(self.tools or (self.reasoning and self.separates_reasoning))

    @property
    def markers(self) -> list[str]:
        """These stay in the text, even if they are special tokens."""
        markers = [*self.tools.format.openers, *self.tools.format.markers] if self.tools else []
        if self.reasoning:
            markers += [self.reasoning.format.opener, self.reasoning.format.closer]
        return markers


class OutputParser:
    """The parts do not depend on how the text is cut into pieces."""

    def __init__(self, syntax: Syntax) -> None:
        reasoning = syntax.reasoning if syntax.separates_reasoning else None
        self.is_reasoning = bool(reasoning and reasoning.is_open)
        self.is_done = False  # the text has ended, or has as many calls as it may
        self._reader = Reader()
        self._parts: list[Part] = []
        self._add = partial(_add_part, self._parts)  # a method would make a cycle with the calls
        self._calls = syntax.tools and Calls(syntax.tools, self._reader, self._add)
        self._reading = self._read(syntax)

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._calls and self._calls.are_whole)

    def feed(self, text: str) -> None:
        self._reader.unread += text
        next(self._reading, None)

    def finish(self) -> None:
        self._reader.is_ended = True
        next(self._reading, None)

    def take(self) -> list[Part]:
        parts = self._parts.copy()
        self._parts.clear()
        return join_parts(parts)

    def _read(self, syntax: Syntax) -> Reading[None]:
        if syntax.reasoning and not syntax.separates_reasoning:
            yield from syntax.reasoning.read_verbatim(self._reader, partial(self._add, "content"))
        elif syntax.reasoning and (yield from syntax.reasoning.read_opening(self._reader)):
            yield from self._read_reasoning(syntax.reasoning, syntax.streams_reasoning)
        with suppress(EnoughCalls):
            yield from self._read_with_calls(self._calls) if self._calls else self._read_content()
        self.is_done = True

    def _read_reasoning(self, reasoning: Reasoning, is_streamed: bool) -> Reading[None]:
        withheld: list[str] = []
        self.is_reasoning = True
        sink = partial(self._add, "reasoning") if is_streamed else withheld.append
        yield from reasoning.read_body(self._reader, sink)
        self._add("reasoning", "".join(withheld))
        self.is_reasoning = False
        yield from drop_newlines(self._reader)

    def _read_content(self) -> Reading[None]:
        reader = self._reader
        self._add("content", reader.release())
        while True:
            self._add("content", reader.unread)
            reader.unread = ""
            if reader.is_ended:
                return
            yield

    def _read_with_calls(self, calls: Calls) -> Reading[None]:
        reader, format = self._reader, calls.tools.format
        sink = partial(self._add, "content")
        openers = (*format.openers, *format.first_openers)
        if calls.tools.has_json_answer and not (yield from reader.peek(*openers)):
            yield from self._read_content()
            return
        is_at_call = bool((yield from reader.peek(*format.first_openers)))
        while is_at_call or (yield from reader.pass_prose(format.openers, sink)):
            is_at_call = False
            try:
                yield from format.read(reader, calls)
            except Malformed:
                sink(reader.release())
            else:
                yield from reader.peek()
                if not reader.unread:  # only white space followed
                    return


def _add_part(parts: list[Part], kind: Kind, text: str) -> None:
    if text:
        parts.append(Part(kind, text))
