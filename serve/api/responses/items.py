"""The items of an input, and the chat messages that they stand for."""

from itertools import groupby
from typing import Literal

from msgspec import Struct

from serve.api.conversation import Function, Message, ToolCall
from serve.api.errors import BadField

REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Text(Struct):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class Item(Struct):
    """One record for all types: a message may come without its type, so there is no tag."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Text] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Text] | None = None

    def to_chat(self) -> Message:
        kind = self.type or "message"
        for field in REQUIRED_FIELDS[kind]:
            if getattr(self, field) is None:
                raise BadField("input", f"a {kind} item needs {field}")
        if kind == "reasoning":
            if self.encrypted_content and not self.content:
                raise BadField("input", "encrypted reasoning cannot be read here")
            return Message("assistant", reasoning_content=_join_texts(self.content) or None)
        if kind == "function_call":
            call = ToolCall(Function(self.name or "", self.arguments), self.call_id)
            return Message("assistant", tool_calls=[call])
        if kind == "function_call_output":
            return Message("tool", _join_texts(self.output), tool_call_id=self.call_id)
        assert self.role
        return Message(self.role, _join_texts(self.content))


def to_messages(items: list[Item]) -> list[Message]:
    """An assistant's turn comes as a run of items, and a template wants one message."""
    messages: list[Message] = []
    for is_own, run in groupby(map(Item.to_chat, items), lambda m: m.role == "assistant"):
        pieces = list(run)
        messages += [_merge(pieces)] if is_own else pieces
    return messages


def _merge(pieces: list[Message]) -> Message:
    thoughts = [piece.reasoning_content for piece in pieces if piece.reasoning_content]
    return Message(
        "assistant",
        "\n".join(piece.content for piece in pieces if isinstance(piece.content, str)),
        reasoning_content="\n".join(thoughts) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls or ()],
    )


def _join_texts(content: str | list[Text] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())
