"""One sequence's place in its grammar, and the request's rules that a grammar cannot state."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from serve.grammar.cap import ReasoningCap, Thought
from serve.grammar.vocabulary import Vocabulary
from serve.request import Sampling

Mask = NDArray[np.uint32]  # one row of `Masks.bits`


class Rules(Struct, frozen=True, kw_only=True):
    """What the choices of one prompt must keep to."""

    vocabulary: Vocabulary
    matcher: LLMatcher | None  # at its start, where it stays
    cap: ReasoningCap | None = None
    stop_tokens: frozenset[int]  # with all of the model's EOS ids, if there is a matcher
    min_tokens: int = 0
    ignores_eos: bool = False

    def adapt(self, sampling: Sampling) -> Sampling:
        """A grammar's masks put the end off themselves, and only while there is a way to go on.

        If the sampler barred tokens too, none might be left.
        """
        if not self.matcher:
            return sampling
        return replace(sampling, min_tokens=0, stop_tokens=self.stop_tokens)


class GrammarConstraint:
    """Belongs to `fill_masks`. Between its calls, the loop may `advance` it and read `error`."""

    def __init__(self, rules: Rules) -> None:
        self.error: str | None = None
        self.rules = rules
        self.matcher = rules.matcher and rules.matcher.deep_copy()
        self.has_ended = False
        self._pending: list[int] = []
        self._num_tokens = 0
        self._thought = rules.cap.start if rules.cap else None
        self._own_stops = rules.stop_tokens - rules.vocabulary.eos_tokens

    def advance(self, tokens: list[int]) -> None:
        self._pending += tokens

    def catch_up(self) -> list[int]:
        """Returns the tokens that the matcher has yet to consume."""
        tokens = self.cut_at_stop(self._pending)
        self.has_ended |= len(tokens) < len(self._pending)
        self._pending = []
        if self.has_ended:
            return []
        self._num_tokens += len(tokens)
        if self._thought:
            self._thought = self._think(tokens)
        return tokens

    def cut_at_stop(self, tokens: list[int]) -> list[int]:
        stops = self.rules.stop_tokens
        if stops.isdisjoint(tokens):
            return tokens
        return list(takewhile(lambda token: token not in stops, tokens))

    @property
    def may_reason(self) -> bool:
        return self._thought is not None

    @property
    def amends_masks(self) -> bool:
        rules = self.rules
        is_short = self._num_tokens < rules.min_tokens
        return bool(self._thought or self._own_stops or rules.ignores_eos or is_short)

    def find_forced(self, path: Sequence[int]) -> int | None:
        """The token that the cap on reasoning puts after these drafts, if any."""
        rules, thought = self.rules, self._think(path)
        forced = rules.cap.find_forced(thought) if rules.cap and thought else None
        is_barred = forced in rules.stop_tokens and self._num_tokens + len(path) < rules.min_tokens
        return None if is_barred else forced

    def amend(self, mask: Mask, path: Sequence[int]) -> None:
        """Apply the rules to the grammar's mask for what follows these drafts."""
        forced = self.find_forced(path) if self._thought else None
        if forced is not None and _allows(mask, forced):  # not so within a character
            mask[:] = 0
            _allow(mask, [forced])
            return
        rules, eos_tokens = self.rules, self.rules.vocabulary.eos_tokens
        if self._own_stops and _allows(mask, min(eos_tokens)):
            _allow(mask, self._own_stops)
        if self._num_tokens + len(path) < rules.min_tokens:
            _put_off(mask, rules.stop_tokens)
        elif rules.ignores_eos:
            _put_off(mask, eos_tokens)

    def _think(self, tokens: Sequence[int]) -> Thought | None:
        thought, cap = self._thought, self.rules.cap
        for token in tokens:
            if not (cap and thought):
                break
            thought = cap.follow(thought, token)
        return thought


def _allows(mask: Mask, token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)


def _allow(mask: Mask, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] |= 1 << token % 32


def _put_off(mask: Mask, tokens: Iterable[int]) -> None:
    """Bar these tokens, unless they are all that is allowed."""
    allowed = [token for token in tokens if _allows(mask, token)]
    for token in allowed:
        mask[token // 32] ^= 1 << token % 32
    if allowed and not mask.any():
        _allow(mask, allowed)
