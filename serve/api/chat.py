"""POST /v1/chat/completions"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from serve.api.choice import Scored
from serve.api.errors import BadField
from serve.api.job import Job, check_text_length, make_job
from serve.api.openai import MIN_LOGPROB, Json, OpenAiBody, OpenAiReply
from serve.api.parsing import check_nesting
from serve.api.route import Reply
from serve.api.sampling import TopLogprobs
from serve.api.served import ServedModel
from serve.text.chat import TemplateError


class Part(Struct):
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
    content: str | list[Part] | None = None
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


class ChatBody(OpenAiBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "needs logprobs to be true")
        job = make_job(
            model,
            self,
            [self._encode(model)],
            prompt_field="messages",
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            default_max_tokens=model.engine.max_length,
        )
        return job, ChatReply(model, self)

    def _encode(self, model: ServedModel) -> list[int]:
        template, variables = model.tokenizer.chat, self.chat_template_kwargs or {}
        if reserved := template.reserved_names.intersection(variables):
            raise BadField("chat_template_kwargs", f"cannot set {min(reserved)}")
        messages = [message.to_template() for message in self.messages]
        check_text_length(model, sum(len(message["content"]) for message in messages), "messages")
        try:
            return template.encode(messages, variables)
        except TemplateError as error:
            raise BadField("messages", str(error)) from None


class ChatReply(OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _render_text(self, text: str, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self.is_streamed else "message": message}

    def _render_logprobs(self, scores: list[Scored]) -> Json:
        return {
            "content": [
                self._render_token(score.token, score.logprobs.chosen)
                | {"top_logprobs": [self._render_token(*entry) for entry in score.logprobs.top]}
                for score in scores
            ]
        }

    def _render_token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name_token(token),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": tuple(self._tokenizer.token_bytes(token)),
        }
