"""Ends reasoning that has used up its tokens, by forcing the marker that closes it."""

from typing import NamedTuple

from serve.grammar.vocabulary import Vocabulary
from serve.text.reasoning import Reasoning


class Thought(NamedTuple):
    """How far an output is that reasons, or may yet begin to."""

    is_open: bool
    num_tokens: int = 0
    tail: bytes = b""  # which may be the start of a marker
    num_forced: int = 0


class ReasoningCap:
    def __init__(self, vocabulary: Vocabulary, reasoning: Reasoning, max_tokens: int) -> None:
        self.start = Thought(reasoning.is_open)
        self._max_tokens = max_tokens
        self._token_bytes = vocabulary.token_bytes
        self._opener = reasoning.format.opener.encode()
        self._closer = reasoning.format.closer.encode()
        self._closing_tokens = vocabulary.spell(reasoning.format.closer)

    def find_forced(self, thought: Thought) -> int | None:
        """The token that must come next, if any."""
        is_spent = thought.is_open and thought.num_tokens >= self._max_tokens
        return self._closing_tokens[thought.num_forced] if is_spent else None

    def follow(self, thought: Thought, token: int) -> Thought | None:
        """None once there can be no more reasoning."""
        text = thought.tail + self._token_bytes[token]
        if self._closer in text:
            return None
        if not (thought.is_open or (text := text.lstrip()).startswith(self._opener)):
            is_undecided = self._opener.startswith(text)
            return Thought(False, thought.num_tokens + 1, text) if is_undecided else None
        num_forced = thought.num_forced + 1 if token == self.find_forced(thought) else 0
        return Thought(True, thought.num_tokens + 1, text[-len(self._closer) :], num_forced)
