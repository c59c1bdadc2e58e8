"""What a format provides, and what formats have in common."""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from serve.grammar.lark import Lark
from serve.text.chat import Adapter
from serve.text.parts import Kind
from serve.text.reader import Malformed, Reader, Reading
from serve.text.tools.spelling import Schemas

NAME_LETTER = r'[^\s<>\[{"]'
NAME = re.compile(f"{NAME_LETTER}*")


class ToolFormat(Struct, frozen=True, kw_only=True):
    signature: tuple[str, ...]  # a template that has all of these uses the format
    openers: tuple[str, ...]  # where calls begin, the usual one first
    first_openers: tuple[str, ...] = ()  # the same, but only before any content
    markers: tuple[str, ...] = ()  # its other words that may be special tokens
    read: Callable[[Reader, "Calls"], Reading[None]]  # from an opener, which it must read
    spell: Callable[[Lark, Schemas], dict[str, str]]  # for each opener, the calls that follow it
    make_id: Callable[[], str] = lambda: f"call_{secrets.token_hex(12)}"
    adapt: Adapter | None = None  # for templates that do not render tools on their own


class Toolset(Struct, frozen=True):
    format: ToolFormat
    schemas: Mapping[str, dict[str, Any]]  # of each tool's arguments, by its name
    allows_parallel: bool = True
    is_required: bool = False  # the turn must consist of calls
    enforced: frozenset[str] = frozenset()  # the tools whose arguments must fit their schemas
    has_answer: bool = False  # content has a grammar of its own
    has_json_answer: bool = False  # so a call within content is only a string that quotes one


class EnoughCalls(Exception):
    """The turn has the one call that it may have."""


class Calls:
    """Takes the calls that a format finds. Each step settles the text read so far as syntax."""

    def __init__(self, tools: Toolset, reader: Reader, add: Callable[[Kind, str], None]) -> None:
        self.tools = tools
        self._reader, self._add = reader, add
        self._num_begun = self._num_ended = 0

    @property
    def are_whole(self) -> bool:
        return 0 < self._num_begun == self._num_ended

    def begin(self, name: str) -> None:
        if name not in self.tools.schemas:
            raise Malformed
        self._num_begun += 1
        self._reader.release()
        self._add("call", name)

    def write(self, arguments: str) -> None:
        self._reader.release()
        self._add("arguments", arguments)

    def end(self) -> None:
        self._num_ended += 1
        if not self.tools.allows_parallel:
            raise EnoughCalls


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.peek()
    return (yield from reader.read_while(NAME))


def read_arguments(reader: Reader, calls: Calls, name: str) -> Reading[None]:
    """Make a call of the JSON object that comes next."""
    if not (yield from reader.peek("{")):
        raise Malformed
    calls.begin(name)
    yield from reader.read_json(calls.write)
    calls.end()


def read_json_call(reader: Reader, calls: Calls) -> Reading[None]:
    """Read {"name": ..., "arguments": {...}}, whose keys may come in any order."""
    name, arguments, is_made = "", "{}", False
    yield from reader.expect("{")
    while True:
        key = yield from reader.expect('"name"', '"arguments"', '"parameters"', '"type"', '"id"')
        yield from reader.expect(":")
        if key in ('"type"', '"id"'):
            yield from _read_string(reader)
        elif is_made:
            raise Malformed
        elif key == '"name"':
            name = yield from _read_string(reader)
        elif (yield from reader.peek('"')):  # JSON within a string, as in OpenAI's own format
            arguments = (yield from _read_string(reader)) or arguments
        elif name:
            yield from read_arguments(reader, calls, name)
            is_made = True
        else:
            arguments = yield from reader.read_json()
        if (yield from reader.expect(",", "}")) == "}":
            break
    if is_made:
        reader.release()
    else:
        calls.begin(name)
        calls.write(arguments)
        calls.end()


def _read_string(reader: Reader) -> Reading[str]:
    text = yield from reader.read_json()
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        raise Malformed from None
