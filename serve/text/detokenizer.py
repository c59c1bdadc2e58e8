"""Text from tokens, as they arrive."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from serve.text.tokenizer import Tokenizer

# Each step decodes all held tokens again, so a run of invalid bytes must not be held for ever.
MAX_HELD_TOKENS = 64


class Detokenizer:
    """Yields whole characters only, at a cost that does not grow with the text."""

    __slots__ = ("_backend", "_held", "_skipped", "_stream", "_tokenizer")

    def __init__(
        self, tokenizer: Tokenizer, skip_special_tokens: bool, markers: Sequence[str] = ()
    ) -> None:
        """`markers` are never skipped."""
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend
        self._skipped = (
            tokenizer.special_tokens_but(*markers) if skip_special_tokens else frozenset()
        )
        self._stream = DecodeStream(tokenizer.anchor)
        self._held: tuple[int, ...] = ()  # the tokens that have not become text yet

    def step(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # untyped: an invalid byte has changed how the bytes before it decode
            self._held += (token,)
            return self.flush()
        if text is None:
            self._held += (token,)
            return self.flush() if len(self._held) >= MAX_HELD_TOKENS else ""
        self._held = ()
        return text

    def flush(self) -> str:
        """Give up waiting: what is held becomes text, with U+FFFD for any broken character."""
        text = self._tokenizer.decode(self._held)
        self._stream = DecodeStream(self._tokenizer.anchor)
        self._held = ()
        return text
