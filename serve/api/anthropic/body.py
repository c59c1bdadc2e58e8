"""POST /v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from serve.api.anthropic.blocks import Text, Turn, join_texts
from serve.api.anthropic.reply import CountReply, MessageReply
from serve.api.chat import ChatBody
from serve.api.conversation import ChosenFunction, Message, NamedChoice, Signature, Tool, ToolName
from serve.api.errors import BadField, refuse
from serve.api.job import Job
from serve.api.limits import MAX_STOP_STRINGS
from serve.api.route import Reply
from serve.api.sampling import StopString, Temperature, TopK, TopP
from serve.api.served import ServedModel
from serve.api.structure import NamedSchema, ResponseFormat
from serve.api.thinking import Thinking


class CustomTool(Struct):
    name: ToolName
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[dict[str, Any]] | None = None

    def to_chat(self) -> Tool:
        if self.defer_loading:
            raise BadField("tools", "defer_loading is not supported")
        examples = {"examples": self.input_examples} if self.input_examples else {}
        schema = self.input_schema | examples
        return Tool(function=Signature(self.name, self.description, schema, self.strict))


class ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def to_chat(self) -> Literal["auto", "none", "required"] | NamedChoice:
        if self.type == "tool":
            return NamedChoice(function=ChosenFunction(self.name or ""))
        return "required" if self.type == "any" else self.type


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]

    def to_chat(self) -> ResponseFormat:
        return ResponseFormat(type=self.type, json_schema=NamedSchema(self.schema))


class OutputConfig(Struct, forbid_unknown_fields=True):
    format: OutputFormat | None = None
    effort: Literal["high"] | None = None  # the default


class ThinkingMode(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=1)] | None = None
    display: Literal["summarized"] | None = None


class CountBody(Struct, kw_only=True):
    """The fields that make up the prompt."""

    length_field = "max_tokens"

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Text] | None = None
    tools: list[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingMode | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older name of `output_config.format`
    container: Any = None
    context_management: Any = None
    mcp_servers: Any = None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    @property
    def is_slow(self) -> bool:
        return bool(self.tools or self.output_config or self.output_format)

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        return Job([]), CountReply(len(self._to_chat().to_turn(model, self._thinking).prompt))

    @property
    def _thinking(self) -> Thinking | None:
        return Thinking("thinking", self.thinking.type) if self.thinking else None

    def _to_chat(self, **sampling: Any) -> ChatBody:
        refuse(self, "container", "context_management", "mcp_servers")
        system = [Message("system", join_texts(self.system))] if self.system else []
        messages = system + [message for turn in self.messages for message in turn.to_chat()]
        if messages[-1].tool_calls:
            raise BadField("messages", "the last one has a tool_use without its tool_result")
        choice = self.tool_choice or ToolChoice()
        format = self.output_config.format if self.output_config else None
        if format and self.output_format:
            raise BadField("output_format", "cannot be combined with output_config.format")
        format = format or self.output_format
        return ChatBody(
            messages=messages,
            continue_final_message=messages[-1].role == "assistant",
            thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            response_format=format.to_chat() if format else None,
            tools=[tool.to_chat() for tool in self.tools or ()],
            tool_choice=choice.to_chat(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            **sampling,
        )


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        chat = self._to_chat(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
        )
        try:
            job = chat.to_job(model, self._thinking)
        except BadField as error:
            format = "output_format" if self.output_format else "output_config"
            names = {"response_format": format, "thinking_token_budget": "thinking"}
            raise error.rename(names) from None
        return job, MessageReply(model.name, job, bool(self.stream))
