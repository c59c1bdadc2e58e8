"""Responses, their events and their errors."""

import secrets
import time
from collections.abc import Sequence
from itertools import count

from msgspec.json import encode

from serve.api.choice import Choice
from serve.api.errors import ApiError
from serve.api.events import named_event
from serve.api.job import Job
from serve.api.responses.output import CallItem, Event, MessageItem, OutputItem, ReasoningItem
from serve.text.chat import Json
from serve.text.parts import Part

ENDINGS: dict[str | None, Json] = {  # by finish reason
    "stop": {"status": "completed"},
    "tool_calls": {"status": "completed"},
    "length": {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
    "abort": {"status": "cancelled"},
}


def render_error(error: ApiError) -> Json:
    return {"error": {name: value for name, value in error.to_json().items() if name != "object"}}


class ResponseReply:
    """Renders the one choice of a job. A whole reply is made as a stream is, without the events."""

    def __init__(self, settings: Json, job: Job, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self._tools = job.syntax.tools if job.syntax else None
        self._header = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            **settings,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._items: list[OutputItem] = []  # the last one is open until the choice ends
        self._is_started = False
        self._sequence = count()

    def whole(self, choices: Sequence[Choice]) -> bytes:
        (choice,) = choices
        self._read(choice)
        ending = ENDINGS[choice.finish_reason]
        self._end_item(is_whole=ending["status"] == "completed")
        return encode(self._render(**ending, usage=_render_usage(choice)))

    def event(self, choice: Choice) -> bytes:
        return self._encode(self._start() + self._read(choice))

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        (choice,) = choices
        if error:
            return self._fail(choice, error)
        ending = ENDINGS[choice.finish_reason]
        is_whole = ending["status"] == "completed"
        events = self._end_item(is_whole)
        last = {"response": self._render(**ending, usage=_render_usage(choice))}
        return self._encode([*events, ("completed" if is_whole else "incomplete", last)])

    def _fail(self, choice: Choice, error: ApiError) -> bytes:
        """OpenAI's client raises only on an event with `error`. Others wait for the response."""
        before = self._encode(self._start() + self._end_item(is_whole=False))
        cause = {"code": "server_error", "message": error.message}
        number = next(self._sequence)
        alarm = named_event("error", sequence_number=number, **cause, **render_error(error))
        response = self._render(status="failed", error=cause, usage=_render_usage(choice))
        return before + alarm + self._encode([("failed", {"response": response})])

    def _start(self) -> list[Event]:
        if self._is_started:
            return []
        self._is_started = True
        fields = {"response": self._render(status="in_progress")}
        return [("created", fields), ("in_progress", fields)]

    def _read(self, choice: Choice) -> list[Event]:
        events: list[Event] = []
        for part in choice.take_parts():
            if not self._items or part.kind != self._items[-1].kind:
                events += self._end_item(is_whole=True)
                self._items.append(self._make_item(part))
                events += self._items[-1].begin()
            if part.kind != "call":
                events.append(self._items[-1].extend(part.text))
        return events

    def _make_item(self, part: Part) -> OutputItem:
        index = len(self._items)
        if part.kind == "call":
            assert self._tools
            return CallItem(index, part.text, self._tools.format.make_id())
        return ReasoningItem(index) if part.kind == "reasoning" else MessageItem(index)

    def _end_item(self, is_whole: bool) -> list[Event]:
        return self._items[-1].end(is_whole) if self._items else []

    def _render(self, **fields: object) -> Json:
        return self._header | {"output": [item.render() for item in self._items], **fields}

    def _encode(self, events: list[Event]) -> bytes:
        return b"".join(
            named_event(f"response.{name}", sequence_number=next(self._sequence), **fields)
            for name, fields in events
        )


def _render_usage(choice: Choice) -> Json:
    num_input_tokens = len(choice.prompt.tokens)
    return {
        "input_tokens": num_input_tokens,
        "input_tokens_details": {
            "cached_tokens": choice.num_cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": choice.num_tokens,
        "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
        "total_tokens": num_input_tokens + choice.num_tokens,
    }
