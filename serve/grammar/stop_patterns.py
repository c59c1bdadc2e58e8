"""Regular expressions that end a text. An automaton reads each byte once, and never backtracks."""

import re
from collections.abc import Sequence
from functools import cache

from llguidance import LLTokenizer

from serve.grammar.compiler import compile_grammar, explain_failure
from serve.grammar.lark import GrammarError, quote_regex
from serve.text.stops import StopScanner, StopStrings

# llguidance would pass over these, and so match anywhere.
START_ANCHOR = re.compile(r"(?:\A|[(|:)])(?<!\\[(|:)])(?:\^|\\A)")


class StopPatterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        if any(map(START_ANCHOR.search, patterns)):
            raise GrammarError("cannot be anchored at the start of the text")
        self.by_rule = {f"p{index}": pattern for index, pattern in enumerate(patterns)}
        rules = [f"{r}[lazy,capture]: /(?s:.*)/ {quote_regex(p)}" for r, p in self.by_rule.items()]
        grammar = "\n".join([f"start: {' | '.join(self.by_rule)}", *rules])
        self.matcher = compile_grammar(_index_bytes(), grammar)
        if self.matcher.is_accepting():
            raise GrammarError("matches the empty text")


class PatternScanner(StopScanner):
    """Also stops where a pattern's first match ends. The match stays in the text."""

    __slots__ = ("_matcher", "_patterns")

    def __init__(self, stops: StopStrings | None, patterns: StopPatterns) -> None:
        super().__init__(stops or StopStrings(()))
        self._patterns = patterns
        self._matcher = patterns.matcher.deep_copy()

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """Raises `GrammarError` once the automaton has outgrown llguidance's limits."""
        data = piece.encode()
        length = self._read(data)
        while not may_stop and self._matcher.is_stopped():
            self._matcher = self._patterns.matcher.deep_copy()
            length += self._read(data[length:])
        text = super().feed(data[:length].decode(), may_stop)
        if self.matched or not self._matcher.is_stopped():
            return text
        rule, _ = min(self._matcher.get_captures())
        self.matched = self._patterns.by_rule[rule]
        text, self.held = text + self.held, ""
        return text

    def _read(self, data: bytes) -> int:
        length = self._matcher.try_consume_tokens(list(data))
        if self._matcher.is_error():
            raise GrammarError(f"is too complex: {explain_failure(self._matcher)}")
        return length


@cache
def _index_bytes() -> LLTokenizer:
    """A vocabulary in which each byte is the token of that number."""
    return LLTokenizer("byte", slices=[])
