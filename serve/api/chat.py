"""POST /v1/chat/completions"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from serve.api.choice import Choice, Delta, Scored
from serve.api.conversation import Message, Tool
from serve.api.errors import BadField
from serve.api.job import Job, check_text_length, make_job
from serve.api.openai import MIN_LOGPROB, OpenAiBody, OpenAiFields, OpenAiReply
from serve.api.route import Reply
from serve.api.sampling import TopLogprobs
from serve.api.served import ServedModel
from serve.text.chat import Json, TemplateError, reads_tools
from serve.text.output import Syntax
from serve.text.parts import Part
from serve.text.reasoning import Reasoning, choose_reasoning_format, expect_reasoning
from serve.text.tools.calls import ToolFormat, Toolset
from serve.text.tools.formats import choose_tool_format

PROMPT_END_TOKENS = 16  # enough for a marker and the white space after it


class ChatBody(OpenAiBody, kw_only=True):
    supported: ClassVar[tuple[str, ...]] = ("continue_final_message", "tools")

    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[Tool] | None = None
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        job = self.to_job(model)
        reply = ParsedChatReply(model, self, job.syntax) if job.syntax else ChatReply(model, self)
        return job, reply

    def to_job(self, model: ServedModel) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "needs logprobs to be true")
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise BadField(
                "add_generation_prompt", "must be the opposite of continue_final_message"
            )
        messages = [message.to_template() for message in self.messages]
        begun = self._find_begun_text(messages[-1])
        source = model.tokenizer.chat.source
        format = choose_tool_format(model.settings.get("tool_call_parser"), source)
        tools = self._offer_tools(format, source)
        prompt = self._encode(model, messages, format, self.tools if tools else None)
        job = make_job(
            model,
            self,
            [prompt],
            prompt_field="messages",
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            default_max_tokens=model.engine.max_length,
        )
        reasoning = self._expect_reasoning(model, prompt, begun)
        if not (reasoning or tools):
            return job
        syntax = Syntax(reasoning, tools, streams_reasoning=self.stream_reasoning is not False)
        return msgspec.structs.replace(job, syntax=syntax)

    def _find_begun_text(self, last: Json) -> str:
        """What the client has written of the turn that it asks for."""
        if not self.continue_final_message:
            return ""
        if last["role"] != "assistant" or "tool_calls" in last:
            problem = "the last message must be the assistant's, and have no tool calls"
            raise BadField("continue_final_message", problem)
        return last["content"]

    def _offer_tools(self, format: ToolFormat | None, template: str) -> Toolset | None:
        if not self.tools or self.tool_choice == "none":
            return None
        if format is None:
            problem = "this model's format of tool calls is unknown"
            raise BadField("tools", f"{problem}; start the server with --tool-call-parser")
        if not (format.adapt or reads_tools(template)):
            problem = "the model's chat template leaves them out"
            raise BadField("tools", f"{problem}; start the server with --chat-template")
        schemas = {tool.function.name: tool.function.parameters or {} for tool in self.tools}
        if len(schemas) < len(self.tools):
            raise BadField("tools", "two of them have the same name")
        return Toolset(format, schemas, allows_parallel=self.parallel_tool_calls is not False)

    def _expect_reasoning(
        self, model: ServedModel, prompt: list[int], begun: str
    ) -> Reasoning | None:
        name = model.settings.get("reasoning_parser")
        format = choose_reasoning_format(name, model.tokenizer.chat.source)
        if format is None or self.separate_reasoning is False:
            return None
        return expect_reasoning(format, model.tokenizer.decode(prompt[-PROMPT_END_TOKENS:]), begun)

    def _encode(
        self,
        model: ServedModel,
        messages: list[Json],
        format: ToolFormat | None,
        tools: list[Tool] | None,
    ) -> list[int]:
        template, variables = model.tokenizer.chat, self.chat_template_kwargs or {}
        if reserved := template.reserved_names.intersection(variables):
            raise BadField("chat_template_kwargs", f"cannot set {min(reserved)}")
        check_text_length(model, sum(map(_count_chars, messages)), "messages")
        for field, value in (("tools", tools), ("chat_template_kwargs", variables)):
            if value:
                check_text_length(model, len(msgspec.json.encode(value)), field)
        try:
            return template.encode(
                messages,
                variables,
                msgspec.to_builtins(tools or []),
                adapt=format.adapt if format else None,
                continues=bool(self.continue_final_message),
            )
        except TemplateError as error:
            raise BadField("messages", str(error)) from None


def _count_chars(message: Json) -> int:
    return sum(len(v if isinstance(v, str) else msgspec.json.encode(v)) for v in message.values())


class ChatReply(OpenAiReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _render_text(self, text: str, is_first: bool) -> Json:
        message = {"content": text, "reasoning_content": None}
        return {self._message_field: {"role": "assistant"} | message if is_first else message}

    @property
    def _message_field(self) -> str:
        return "delta" if self.is_streamed else "message"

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


class Progress(Struct):
    """What has been sent of a choice."""

    num_calls: int = 0
    has_content: bool = False


class ParsedChatReply(ChatReply):
    """For an output that may hold reasoning or tool calls."""

    def __init__(self, model: ServedModel, fields: OpenAiFields, syntax: Syntax) -> None:
        super().__init__(model, fields)
        self._tools = syntax.tools
        self._progress: defaultdict[Choice, Progress] = defaultdict(Progress)

    def _render_choice(self, choice: Choice, delta: Delta) -> Json:
        rendered, progress = super()._render_choice(choice, delta), self._progress[choice]
        message = rendered[self._message_field]
        content = "".join([part.text for part in delta.parts if part.kind == "content"])
        progress.has_content |= bool(content)
        if delta.parts and delta.parts[0].kind == "reasoning":
            message["reasoning_content"] = delta.parts[0].text
        if calls := self._render_calls(delta.parts, progress):
            message["tool_calls"] = calls
        # A turn of calls alone has null for content, so no chunk before the last may say "".
        is_empty = choice.finish_reason and not (progress.has_content or progress.num_calls)
        message["content"] = content or ("" if is_empty else None)
        return rendered

    def _render_calls(self, parts: Sequence[Part], progress: Progress) -> list[Json]:
        calls: list[Json] = []
        for part in parts:
            if part.kind == "call":
                assert self._tools
                call = {"index": progress.num_calls, "id": self._tools.format.make_id()}
                function = {"name": part.text, "arguments": ""}
                calls.append(call | {"type": "function", "function": function})
                progress.num_calls += 1
            elif part.kind == "arguments":
                if not calls:
                    calls.append({"index": progress.num_calls - 1, "function": {}})
                calls[-1]["function"]["arguments"] = part.text
        return calls
