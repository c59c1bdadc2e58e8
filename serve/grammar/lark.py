"""Writes a grammar in llguidance's dialect of Lark.

Each method returns an expression, to be put in sequence with others by a space. llguidance's lexer
takes the longest match, except that a lazy rule wins as soon as it matches.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_GRAMMAR_CHARS = 2**19
MAX_GBNF_CHARS = 2**15
NUM_CACHED_GBNFS = 64
PROSE = "/(?s:.+)/?"  # any text, but no special token
# Forcing would tokenize through Python, so each of the executor's threads would wait for the GIL.
OPTIONS = '%llguidance {"no_forcing": true}'
# With no bound on white space, a model that is at a loss writes nothing else.
JSON_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,40}", "coerce_one_of": True}


class GrammarError(Exception):
    """A grammar is malformed, or too complex."""


class Lark:
    def __init__(self, special_by_name: Mapping[str, int]) -> None:
        self._special_by_name = special_by_name
        self._rules: dict[str, str] = {}  # from what follows a rule's name to that name
        self._inner: list[dict[str, str]] = []
        self._num_chars = 0

    def finish(self, start: str) -> str:
        """The grammar of this expression, as llguidance takes it."""
        rules = [OPTIONS, f"start: {start}", *(name + body for body, name in self._rules.items())]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *self._inner]})

    def text(self, text: str) -> str:
        """This very text, in which the name of a special token stands for that token."""
        return " ".join(map(self._spell, self._split(text)))

    def either(self, options: Iterable[str]) -> str:
        return self._define(": " + " | ".join(options))

    def regex(self, pattern: str) -> str:
        return self._define(f": {quote_regex(pattern)}")

    def json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        own = schema.get("x-guidance")
        options = JSON_OPTIONS | (own if isinstance(own, dict) else {})
        return self._define(f": %json {json.dumps(schema | {'x-guidance': options})}")

    def gbnf(self, source: str) -> str:
        if len(source) > MAX_GBNF_CHARS:
            raise GrammarError(f"has more than {MAX_GBNF_CHARS} characters")
        self._inner.append({"name": f"g{len(self._inner)}", "lark_grammar": _convert_gbnf(source)})
        return "@" + self._inner[-1]["name"]

    def marker(self, marker: str, lead: str = "") -> str:
        """A marker that nothing else can swallow, after text that the terminal `lead` matches.

        Like the parsers of the output, this takes a special token's name for the token.
        """
        first, *rest = self._split(marker)
        spelled = self._define(f"[lazy]: {lead} {_quote(marker)}")
        if first in self._special_by_name:
            return self.either([spelled, f"{lead} {self.text(marker)}"])
        if rest:
            return f"{self.marker(first, lead)} {self.text(''.join(rest))}"
        return spelled

    def until(self, marker: str) -> str:
        """Any text, up to and with the first such marker."""
        return self.marker(marker, PROSE)

    def _define(self, body: str) -> str:
        if body not in self._rules:
            self._rules[body] = f"r{len(self._rules)}"
            self._num_chars += len(body)
        if self._num_chars > MAX_GRAMMAR_CHARS:
            raise GrammarError(f"makes a grammar of more than {MAX_GRAMMAR_CHARS} characters")
        return self._rules[body]

    def _split(self, text: str) -> list[str]:
        names = sorted((n for n in self._special_by_name if n and n in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return list(filter(None, pieces))

    def _spell(self, piece: str) -> str:
        token = self._special_by_name.get(piece)
        return _quote(piece) if token is None else f"<[{token}]>"


def quote_regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@lru_cache(NUM_CACHED_GBNFS)
def _convert_gbnf(source: str) -> str:
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # it raises the base class
        raise GrammarError(" ".join(str(error)[:200].split())) from None
