"""Messages made of content blocks, and the chat messages that they stand for."""

from typing import Any, Literal

from msgspec import Struct

from serve.api.conversation import Function, Message, ToolCall
from serve.api.errors import BadField


class Text(Struct, tag="text"):
    text: str


class Thinking(Struct, tag="thinking"):
    thinking: str


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text] | None = None
    is_error: bool | None = None

    def to_chat(self) -> Message:
        text = ("Error: " if self.is_error else "") + join_texts(self.content or "")
        return Message("tool", text, tool_call_id=self.tool_use_id)


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Text | Thinking | ToolUse | ToolResult]

    def to_chat(self) -> list[Message]:
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        texts = [block for block in self.content if isinstance(block, Text)]
        thoughts = [block.thinking for block in self.content if isinstance(block, Thinking)]
        uses = [block for block in self.content if isinstance(block, ToolUse)]
        results = [block.to_chat() for block in self.content if isinstance(block, ToolResult)]
        if (results and self.role != "user") or ((thoughts or uses) and self.role != "assistant"):
            raise BadField("messages", f"a block does not belong in a message of the {self.role}")
        if results and not texts:
            return results
        message = Message(
            self.role,
            join_texts(texts),
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[ToolCall(Function(use.name, use.input), use.id) for use in uses],
        )
        return [*results, message]


def join_texts(content: str | list[Text]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
