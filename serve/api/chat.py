"""POST /v1/chat/completions: the request, which the other routes for chat translate to."""

from array import array
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from serve.api.chat_reply import ChatReply, ParsedChatReply
from serve.api.conversation import Message, NamedChoice, Tool
from serve.api.errors import BadField
from serve.api.job import Job, check_text_length, make_job
from serve.api.openai import OpenAiBody
from serve.api.route import Reply
from serve.api.sampling import Scoring, TopLogprobs
from serve.api.served import ServedModel
from serve.api.structure import constrain, find_structure
from serve.api.thinking import ReasoningEffort, ReasoningWish, Thinking, read_effort
from serve.text.chat import Json, TemplateError, reads_tools
from serve.text.output import Syntax
from serve.text.reasoning import Reasoning, expect_reasoning
from serve.text.tools.calls import ToolFormat, Toolset

PROMPT_END_TOKENS = 16  # enough for a marker and the white space after it
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class Turn(NamedTuple):
    """A prompt, and what the assistant may write after it."""

    prompt: array[int]
    tools: Toolset | None
    reasoning: Reasoning | None


class ChatBody(OpenAiBody, kw_only=True):
    supported: ClassVar[tuple[str, ...]] = (
        "continue_final_message",
        "reasoning",
        "reasoning_effort",
        "thinking",
        "tool_choice",
        "tools",
    )

    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    separate_reasoning: bool | None = None
    stream_reasoning: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningWish | None = None
    thinking: ReasoningWish | None = None
    thinking_token_budget: Annotated[int, Meta(ge=1)] | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    @property
    def is_slow(self) -> bool:
        return self.has_grammar or bool(self.tools)

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        job = self.to_job(model, self.read_thinking())
        reply = ParsedChatReply(model, self, job.syntax) if job.syntax else ChatReply(model, self)
        return job, reply

    def to_job(self, model: ServedModel, thinking: Thinking | None) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "needs logprobs to be true")
        prompt, tools, reasoning = self.to_turn(model, thinking)
        job = make_job(
            model,
            self,
            [prompt],
            prompt_field="messages",
            scoring=Scoring(self.top_logprobs or 0) if self.logprobs else None,
            default_max_tokens=model.engine.max_length,
        )
        structure = find_structure(self, self.response_format)
        if tools and structure:
            tools = replace(tools, has_answer=True, has_json_answer=structure.is_json)
        job = constrain(model, job, self, structure, tools, reasoning, self.thinking_token_budget)
        syntax = Syntax(
            reasoning,
            tools,
            streams_reasoning=self.stream_reasoning is not False,
            separates_reasoning=self.separate_reasoning is not False,
        )
        markers = [*job.markers, *syntax.markers]
        job = replace(job, markers=markers, syntax=syntax if syntax.needs_parser else None)
        return self.name_choices(job)

    def to_turn(self, model: ServedModel, thinking: Thinking | None) -> Turn:
        model.require_text("messages")
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise BadField(
                "add_generation_prompt", "must be the opposite of continue_final_message"
            )
        messages = [message.to_template() for message in self.messages]
        begun = self._find_begun_text(messages[-1])
        source = model.tokenizer.chat.source
        tools = self._offer_tools(model.tool_format, source)
        variables = (self.chat_template_kwargs or {}) | (
            thinking.to_variables() if thinking else {}
        )
        prompt = self._encode(model, messages, variables, self.tools if tools else None)
        reasoning = _expect_reasoning(model, prompt, begun)
        if thinking:
            thinking.check(reasoning, source)
        return Turn(prompt, tools, reasoning)

    def read_thinking(self) -> Thinking | None:
        if self.thinking and self.reasoning:
            raise BadField("thinking", "cannot be combined with reasoning")
        if wish := self.thinking or self.reasoning:
            return wish.read("thinking" if self.thinking else "reasoning", self.reasoning_effort)
        return read_effort("reasoning_effort", self.reasoning_effort)

    def _find_begun_text(self, last: Json) -> str:
        """What the client has written of the turn that it asks for."""
        if not self.continue_final_message:
            return ""
        if last["role"] != "assistant" or "tool_calls" in last:
            problem = "the last message must be the assistant's, and have no tool calls"
            raise BadField("continue_final_message", problem)
        return last["content"]

    def _offer_tools(self, format: ToolFormat | None, template: str) -> Toolset | None:
        choice, is_required = self.tool_choice, self.tool_choice not in (None, "auto", "none")
        if is_required and not self.tools:
            raise BadField("tool_choice", "demands a call, but there are no tools")
        if not self.tools or choice == "none":
            return None
        if not ((format and format.adapt) or reads_tools(template)):
            flags = "--chat-template" if format else "--chat-template and --tool-call-parser"
            problem = "the model's chat template leaves them out"
            raise BadField("tools", f"{problem}; start the server with {flags}")
        if format is None:
            problem = "this model's format of tool calls is unknown"
            raise BadField("tools", f"{problem}; start the server with --tool-call-parser")
        schemas = {tool.function.name: _find_schema(tool) for tool in self.tools}
        if len(schemas) < len(self.tools):
            raise BadField("tools", "two of them have the same name")
        allows_parallel = self.parallel_tool_calls is not False
        if isinstance(choice, NamedChoice):
            if (name := choice.function.name) not in schemas:
                raise BadField("tool_choice", "names a function that is not among the tools")
            schemas, allows_parallel = {name: schemas[name]}, False
        strict = (tool.function.name for tool in self.tools if tool.function.strict)
        enforced = frozenset(schemas if is_required else strict)
        return Toolset(format, schemas, allows_parallel, is_required, enforced)

    def _encode(
        self, model: ServedModel, messages: list[Json], variables: Json, tools: list[Tool] | None
    ) -> array[int]:
        template, format = model.tokenizer.chat, model.tool_format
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
                salt=self.salt,
            )
        except TemplateError as error:
            raise BadField("messages", str(error)) from None


def _find_schema(tool: Tool) -> Json:
    return NO_ARGUMENTS if tool.function.parameters is None else tool.function.parameters


def _expect_reasoning(model: ServedModel, prompt: array[int], begun: str) -> Reasoning | None:
    if not (format := model.reasoning_format):
        return None
    return expect_reasoning(format, model.tokenizer.decode(prompt[-PROMPT_END_TOKENS:]), begun)


def _count_chars(message: Json) -> int:
    return sum(len(v if isinstance(v, str) else msgspec.json.encode(v)) for v in message.values())
