"""What a generating route provides: a body that translates itself, and a reply's wire format."""

from collections.abc import Sequence
from typing import Protocol

from serve.api.choice import Choice
from serve.api.errors import ApiError
from serve.api.job import Job, check_kept_logprobs
from serve.api.served import ServedModel


class Reply(Protocol):
    is_streamed: bool

    def whole(self, choices: Sequence[Choice]) -> bytes:
        """The JSON body of a reply that is not streamed. May run on a thread."""

    def event(self, choice: Choice) -> bytes:
        """Take a choice's news, and return the SSE events for it, if any."""

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        """The SSE events that end a stream."""


class PromptReply(Reply, Protocol):
    """The reply to a job whose prompts are echoed or scored."""

    def opening(self, choice: Choice) -> bytes:
        """Render a choice's prompt, on a thread, before its first event. Returns any SSE events."""


class Body(Protocol):
    @property
    def length_field(self) -> str:
        """The route's name for the most tokens to generate."""

    @property
    def needs_tokenizer(self) -> bool: ...

    @property
    def is_slow(self) -> bool:
        """Whether translating may take long even if the body is short, as with a grammar."""

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        """May run on a thread. The results must not keep the body alive: it can be large."""


def translate_body(body: Body, model: ServedModel) -> tuple[Job, Reply]:
    job, reply = body.translate(model)
    check_kept_logprobs(job, reply.is_streamed, body.length_field)
    return job, reply
