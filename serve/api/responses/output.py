"""The items of an output. Each tells which events begin, extend and end it."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import DecodeError
from msgspec.json import decode

from serve.text.chat import Json
from serve.text.parts import Kind

Event = tuple[str, Json]  # its type after "response.", and its fields


class OutputItem(ABC):
    id_prefix: ClassVar[str]
    kind: ClassVar[Kind]  # of the parts that extend it

    def __init__(self, index: int) -> None:
        self.status = "in_progress"
        self._id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._index = index
        self._place: Json = {"item_id": self._id, "output_index": index}
        self._pieces: list[str] = []

    def begin(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._index, "item": self.render()})]

    def extend(self, text: str) -> Event:
        self._pieces.append(text)
        return self._announce(text)

    def end(self, is_whole: bool) -> list[Event]:
        self.status = "completed" if is_whole else "incomplete"
        return [("output_item.done", {"output_index": self._index, "item": self.render()})]

    def render(self) -> Json:
        return {"id": self._id, "status": self.status, **self._render_fields()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def _announce(self, text: str) -> Event: ...

    @abstractmethod
    def _render_fields(self) -> Json: ...


class CallItem(OutputItem):
    id_prefix = "fc"
    kind = "arguments"

    def __init__(self, index: int, name: str, call_id: str) -> None:
        super().__init__(index)
        self._call = {"type": "function_call", "call_id": call_id, "name": name}

    def end(self, is_whole: bool) -> list[Event]:
        """A call is whole if its arguments are, however the turn ended."""
        done = self._place | {"name": self._call["name"], "arguments": self._text}
        return [("function_call_arguments.done", done), *super().end(_is_object(self._text))]

    def _announce(self, text: str) -> Event:
        return "function_call_arguments.delta", self._place | {"delta": text}

    def _render_fields(self) -> Json:
        return self._call | {"arguments": self._text}


class TextItem(OutputItem):
    """Its content is one part."""

    fields: ClassVar[Json]
    part: ClassVar[Json]
    event_fields: ClassVar[Json] = {}

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0

    def begin(self) -> list[Event]:
        return [
            *super().begin(),
            ("content_part.added", self._place | {"part": self._render_part()}),
        ]

    def end(self, is_whole: bool) -> list[Event]:
        return [
            (f"{self.part['type']}.done", {**self._place, "text": self._text, **self.event_fields}),
            ("content_part.done", self._place | {"part": self._render_part()}),
            *super().end(is_whole),
        ]

    def _announce(self, text: str) -> Event:
        return f"{self.part['type']}.delta", {**self._place, "delta": text, **self.event_fields}

    def _render_fields(self) -> Json:
        return self.fields | {"content": [self._render_part()] if self._pieces else []}

    def _render_part(self) -> Json:
        return self.part | {"text": self._text}


class MessageItem(TextItem):
    id_prefix = "msg"
    kind = "content"
    fields: ClassVar[Json] = {"type": "message", "role": "assistant"}
    part: ClassVar[Json] = {"type": "output_text", "annotations": [], "logprobs": []}
    event_fields: ClassVar[Json] = {"logprobs": []}


class ReasoningItem(TextItem):
    id_prefix = "rs"
    kind = "reasoning"
    fields: ClassVar[Json] = {"type": "reasoning", "summary": []}
    part: ClassVar[Json] = {"type": "reasoning_text"}


def _is_object(text: str) -> bool:
    try:
        decode(text, type=Json)
    except (DecodeError, RecursionError):
        return False
    return True
