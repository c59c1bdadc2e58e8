"""The messages and tools of a chat, as clients send them and as templates expect them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from serve.api.errors import BadField
from serve.api.parsing import check_nesting
from serve.text.chat import Json
from serve.text.tools.calls import NAME_LETTER

ToolName = Annotated[str, Meta(pattern=rf"^{NAME_LETTER}+\Z")]


class ContentPart(Struct):
    type: str
    text: str | None = None


class Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def __post_init__(self) -> None:
        """Clients send the arguments as JSON text, and templates expect an object."""
        if not self.arguments:
            self.arguments = {}
        elif isinstance(self.arguments, str):
            check_nesting(self.arguments.encode(), "messages")
            try:
                self.arguments = msgspec.json.decode(self.arguments, type=dict[str, Any])
            except msgspec.DecodeError:
                raise BadField("messages", "a tool call's arguments are no JSON object") from None


class ToolCall(Struct):
    function: Function
    id: str | None = None
    type: str | None = "function"


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None

    def to_template(self) -> Json:
        """The message as templates expect it: its content one string, and nothing null."""
        if self.content is None and self.role != "assistant":
            raise BadField("messages", f"a {self.role} message needs content")
        message = {key: value for key, value in msgspec.to_builtins(self).items() if value != []}
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": self._join_content()}

    def _join_content(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        if any(part.type != "text" or part.text is None for part in self.content):
            raise BadField("messages", 'content parts must have the type "text", and a text')
        return "\n".join(part.text or "" for part in self.content)


class Signature(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Signature


class ChosenFunction(Struct):
    name: str


class NamedChoice(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: ChosenFunction
