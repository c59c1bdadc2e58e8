"""POST /v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from serve.api.anthropic.blocks import Text, Turn, join_texts
from serve.api.anthropic.reply import CountReply, MessageReply
from serve.api.chat import ChatBody
from serve.api.conversation import Message, Signature, Tool, ToolName
from serve.api.errors import BadField, refuse
from serve.api.job import Job
from serve.api.limits import MAX_STOP_STRINGS
from serve.api.route import Reply
from serve.api.sampling import StopString, Temperature, TopK, TopP
from serve.api.served import ServedModel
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
    type: str = "auto"
    disable_parallel_tool_use: bool | None = None


class ThinkingMode(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=1)] | None = None
    display: Literal["summarized"] | None = None


class CountBody(Struct, kw_only=True):
    """The fields that make up the prompt."""

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Text] | None = None
    tools: list[CustomTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingMode | None = None
    container: Any = None
    context_management: Any = None
    mcp_servers: Any = None
    output_config: Any = None
    output_format: Any = None

    @property
    def needs_tokenizer(self) -> bool:
        return True

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        return self._to_job(model, max_tokens=0), CountReply()

    def _to_job(self, model: ServedModel, **sampling: Any) -> Job:
        refuse(self, "container", "context_management", "mcp_servers")
        refuse(self, "output_config", "output_format")
        system = [Message("system", join_texts(self.system))] if self.system else []
        messages = system + [message for turn in self.messages for message in turn.to_chat()]
        if messages[-1].tool_calls:
            raise BadField("messages", "the last one has a tool_use without its tool_result")
        choice = self.tool_choice or ToolChoice()
        wish = self.thinking
        thinking = Thinking("thinking", wish.type, wish.budget_tokens) if wish else None
        job = ChatBody(
            messages=messages,
            continue_final_message=messages[-1].role == "assistant",
            chat_template_kwargs=thinking.to_variables() if thinking else None,
            tools=[tool.to_chat() for tool in self.tools or ()],
            tool_choice=choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            **sampling,
        ).to_job(model)
        return thinking.apply(job) if thinking else job


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)]
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        job = self._to_job(
            model,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
        )
        return job, MessageReply(model.name, job, bool(self.stream))
