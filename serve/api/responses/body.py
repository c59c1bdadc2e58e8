"""POST /v1/responses"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from serve.api.chat import ChatBody
from serve.api.conversation import ChosenFunction, Message, NamedChoice, Signature, Tool
from serve.api.errors import BadField, refuse
from serve.api.job import Job
from serve.api.responses.items import Item, to_messages
from serve.api.responses.reply import ResponseReply
from serve.api.route import Reply
from serve.api.sampling import SamplingFields
from serve.api.served import ServedModel
from serve.api.structure import NamedSchema, ResponseFormat
from serve.api.thinking import ReasoningEffort, read_effort
from serve.text.chat import Json

OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "include": [["reasoning.encrypted_content"]],  # reasoning can be sent back as it is
    "n": [1],
    "truncation": ["disabled"],
}


class FunctionTool(Signature, kw_only=True, omit_defaults=True):
    type: Literal["function"]

    def to_chat(self) -> Tool:
        return Tool(function=Signature(self.name, self.description, self.parameters, self.strict))


class FunctionChoice(ChosenFunction):
    type: Literal["function"]


class ReasoningOptions(Struct):
    effort: ReasoningEffort | None = None
    summary: Literal["auto"] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None  # a schema is always enforced

    def to_chat(self) -> ResponseFormat:
        return ResponseFormat(type=self.type, json_schema=NamedSchema(self.schema))


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(SamplingFields, kw_only=True):
    length_field = OWN_NAMES["max_tokens"]

    input: Annotated[str, Meta(min_length=1)] | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = field(
        default=None, name="max_output_tokens"
    )
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: Annotated[int, Meta(ge=1)] | None = None
    text: TextOptions | None = None
    chat_template_kwargs: Json | None = None
    metadata: Json | None = None
    stream: bool | None = None
    store: bool | None = None  # OpenAI's default is true; the response says that it was not stored

    background: Any = None
    context_management: Any = None
    conversation: Any = None
    include: Any = None
    max_tool_calls: Any = None
    moderation: Any = None
    previous_response_id: Any = None
    prompt: Any = None
    top_logprobs: Any = None
    truncation: Any = None

    def __post_init__(self) -> None:
        refuse(self, "background", "conversation", "previous_response_id", "prompt")
        refuse(self, "context_management", "max_tool_calls", "moderation", "top_logprobs")
        refuse(self, "max_completion_tokens")
        refuse(self, *NEUTRAL_VALUES, neutral=NEUTRAL_VALUES)

    @property
    def needs_tokenizer(self) -> bool:
        return True

    @property
    def is_slow(self) -> bool:
        return self.has_grammar or bool(self.tools or self._format)

    @property
    def _format(self) -> TextFormat | None:
        return self.text.format if self.text else None

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        thinking = read_effort("reasoning", self.reasoning.effort if self.reasoning else None)
        try:
            job = self._to_chat().to_job(model, thinking)
        except BadField as error:
            raise error.rename(OWN_NAMES) from None
        return job, ResponseReply(self._echo(model, job), job, bool(self.stream))

    def _to_chat(self) -> ChatBody:
        system = [Message("system", self.instructions)] if self.instructions else []
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        choice = self.tool_choice
        return ChatBody(
            messages=system + to_messages(items),
            chat_template_kwargs=self.chat_template_kwargs,
            thinking_token_budget=self.thinking_token_budget,
            response_format=self._format.to_chat() if self._format else None,
            tools=[tool.to_chat() for tool in self.tools or ()],
            tool_choice=NamedChoice(function=choice)
            if isinstance(choice, FunctionChoice)
            else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            **{name: getattr(self, name) for name in SamplingFields.__struct_fields__},
        )

    def _echo(self, model: ServedModel, job: Job) -> Json:
        """A response repeats the settings that it was made with."""
        sampling = job.prompts[0].sampling
        return {
            "model": model.name,
            "instructions": self.instructions,
            "max_output_tokens": self.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": self.reasoning,
            "text": {"format": self._format or {"type": "text"}},
            "metadata": self.metadata or {},
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
