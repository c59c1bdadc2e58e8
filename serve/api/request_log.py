"""The lines of --log-requests. They hold no header, and so no key."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import count

from serve.api.choice import Choice, count_usage

log = logging.getLogger(__name__)

MAX_LOGGED_BYTES = 4096


class RequestLog:
    def __init__(self) -> None:
        self._numbers = count(1)

    def begin(self, path: str, body: bytes) -> int:
        """The body is quoted, so that it can neither start a line nor steer a terminal."""
        number, text = next(self._numbers), body[:MAX_LOGGED_BYTES].decode(errors="replace")
        log.info("Request %d to %s, %d bytes: %r", number, path, len(body), text)
        return number

    def end(self, number: int, choices: Sequence[Choice]) -> None:
        usage, reasons = count_usage(choices), Counter(c.finish_reason or "cut" for c in choices)
        log.info(
            "Request %d has ended. Tokens: %d prompt, %d cached, %d output. Choices: %s",
            *(number, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens),
            ", ".join(f"{times} {reason}" for reason, times in reasons.items()) or "none",
        )
