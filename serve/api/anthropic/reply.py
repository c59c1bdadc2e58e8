"""Replies and errors in Anthropic's format."""

import secrets
from collections.abc import Sequence

from msgspec import DecodeError
from msgspec.json import decode, encode

from serve.api.choice import Choice
from serve.api.errors import ApiError
from serve.api.events import named_event
from serve.api.job import Job
from serve.text.chat import Json
from serve.text.parts import Kind, Part

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "abort",
}
# For each kind of part: the type of its delta, and the field that holds its text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


def render_error(error: ApiError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessageReply:
    """Renders the one choice of a job."""

    def __init__(self, model_name: str, job: Job, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self._tools = job.syntax.tools if job.syntax else None
        self._header = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._is_started = False
        self._index = -1  # of the open block
        self._kind: Kind | None = None  # of the parts that go into it

    def whole(self, choices: Sequence[Choice]) -> bytes:
        (choice,) = choices
        blocks: list[Json] = []
        ending = _render_ending(choice)
        for part in choice.take_parts():
            if part.kind != "arguments":
                blocks.append(self._render_block(part.kind, part.text))
            else:
                blocks[-1] = _fill_call(blocks[-1], part.text)
        if ending["stop_reason"] == "tool_use" and all(b["type"] != "tool_use" for b in blocks):
            ending["stop_reason"] = "end_turn"
        return encode(self._header | {"content": blocks, **ending, "usage": _render_usage(choice)})

    def event(self, choice: Choice) -> bytes:
        events = [] if self._is_started else [self._start(choice)]
        for part in choice.take_parts():
            if part.kind != self._kind:
                events += self._open_block(part)
            if part.kind != "call":
                kind, field = DELTAS[part.kind]
                delta = {"type": kind, field: part.text}
                events.append(named_event("content_block_delta", index=self._index, delta=delta))
        return b"".join(events)

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        if error:
            return named_event("error", error=render_error(error)["error"])
        (choice,) = choices
        ending = named_event(
            "message_delta", delta=_render_ending(choice), usage=_render_usage(choice)
        )
        return self._close_block() + ending + named_event("message_stop")

    def _start(self, choice: Choice) -> bytes:
        self._is_started = True
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _render_usage(choice)
        return named_event("message_start", message=self._header | message | {"usage": usage})

    def _open_block(self, part: Part) -> list[bytes]:
        closing = self._close_block()
        self._index += 1
        self._kind = part.next_kind
        block = self._render_block(part.kind, part.text if part.kind == "call" else "")
        return [closing, named_event("content_block_start", index=self._index, content_block=block)]

    def _close_block(self) -> bytes:
        return named_event("content_block_stop", index=self._index) if self._kind else b""

    def _render_block(self, kind: Kind, text: str) -> Json:
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": ""}
        if kind == "call":
            assert self._tools
            return {
                "type": "tool_use",
                "id": self._tools.format.make_id(),
                "name": text,
                "input": {},
            }
        return {"type": "text", "text": text}


class CountReply:
    is_streamed = False

    def __init__(self, num_tokens: int) -> None:
        self._num_tokens = num_tokens

    def whole(self, choices: Sequence[Choice]) -> bytes:
        return encode({"input_tokens": self._num_tokens})

    def event(self, choice: Choice) -> bytes:
        raise NotImplementedError

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        raise NotImplementedError


def _fill_call(block: Json, arguments: str) -> Json:
    """An input must be an object, so a call whose arguments are none becomes text."""
    try:
        return block | {"input": decode(arguments, type=Json)}
    except (DecodeError, RecursionError):
        return {"type": "text", "text": f"{block['name']} {arguments}"}


def _render_ending(choice: Choice) -> Json:
    if choice.finish_reason == "stop" and isinstance(choice.matched_stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.matched_stop}
    return {"stop_reason": STOP_REASONS[choice.finish_reason or "stop"], "stop_sequence": None}


def _render_usage(choice: Choice) -> Json:
    return {
        "input_tokens": len(choice.prompt.tokens) - choice.num_cached_tokens,
        "cache_read_input_tokens": choice.num_cached_tokens,
        "output_tokens": choice.num_tokens,
    }
