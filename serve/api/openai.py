"""What OpenAI's completions and chat completions have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

from msgspec import Raw, Struct
from msgspec.json import encode

from serve.api.choice import Choice, Delta, Scored, count_usage
from serve.api.errors import ApiError, refuse
from serve.api.events import DONE, data_event
from serve.api.job import Job, name_choices
from serve.api.sampling import Rid, SamplingFields
from serve.api.served import ServedModel
from serve.api.structure import ResponseFormat
from serve.text.chat import Json
from serve.text.parts import Part
from serve.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
PLACEHOLDER = "\0"


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiFields(SamplingFields, kw_only=True):
    model: str | None = None  # there is one model, whatever it is called
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_prompt_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    rid: Rid | list[Rid] | None = None

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or self.response_format is not None

    def name_choices(self, job: Job) -> Job:
        return name_choices(job, self.rid, len(job.prompts) * job.n > 1) if self.rid else job


class OpenAiBody(OpenAiFields, kw_only=True):
    """Adds the fields that we know but do not support, so that none is silently ignored."""

    supported: ClassVar[tuple[str, ...]] = ()  # those of them that a route does support

    audio: Any = None
    best_of: Any = None
    continue_final_message: Any = None
    custom_logit_processor: Any = None
    custom_params: Any = None
    echo: Any = None
    function_call: Any = None
    functions: Any = None
    input_ids: Any = None
    lora_path: Any = None
    modalities: Any = None
    prediction: Any = None
    reasoning: Any = None
    reasoning_effort: Any = None
    return_cached_tokens_details: Any = None
    return_hidden_states: Any = None
    return_input_ids_in_sglext: Any = None
    return_meta_info: Any = None
    return_output_ids_in_sglext: Any = None
    return_routed_experts: Any = None
    return_sampling_mask: Any = None
    return_spec_tokens_details: Any = None
    session_params: Any = None
    suffix: Any = None
    thinking: Any = None
    tool_choice: Any = None
    tools: Any = None
    watermark: Any = None
    web_search_options: Any = None

    def __post_init__(self) -> None:
        unsupported = [field for field in UNSUPPORTED_FIELDS if field not in self.supported]
        refuse(self, *unsupported, neutral=NEUTRAL_VALUES)


UNSUPPORTED_FIELDS = OpenAiBody.__struct_fields__[len(OpenAiFields.__struct_fields__) :]
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "best_of": [1],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
}


class OpenAiReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    token_id_fields: ClassVar[tuple[str, ...]] = ("token_ids",)

    def __init__(self, model: ServedModel, fields: OpenAiFields) -> None:
        self.is_streamed = bool(fields.stream)
        self._tokenizer = model.tokenizer
        self._options = fields.stream_options or StreamOptions()
        self._has_token_ids = bool(fields.return_token_ids) or not model.has_text
        self._has_prompt_ids = bool(fields.return_token_ids or fields.return_prompt_token_ids)
        self._prompt_ids: dict[int, Raw] = {}  # by prompt, which its choices share
        rid = fields.rid if isinstance(fields.rid, str) else None
        self._header = {
            "id": rid or f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self.is_streamed else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
        }
        self._started: set[Choice] = set()

    @abstractmethod
    def _render_text(self, text: str, is_first: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _render_logprobs(self, scores: list[Scored]) -> Json: ...

    def whole(self, choices: Sequence[Choice]) -> bytes:
        # Encoded one by one, so that a thread never holds the GIL for long.
        rendered = [Raw(encode(self._render_choice(choice, choice.take()))) for choice in choices]
        return encode(self._header | {"choices": rendered, "usage": _render_usage(choices)})

    def event(self, choice: Choice) -> bytes:
        delta = choice.take()
        if choice.frame and not choice.finish_reason:
            if not delta.parts:
                return choice.frame % encode(delta.text) if delta.text else b""
            if len(delta.parts) == 1 and delta.parts[0].kind == choice.frame_kind:
                return choice.frame % encode(delta.parts[0].text)
        event = self._render_event(choice, delta)
        self._started.add(choice)
        has_extras = self._has_token_ids or self._options.continuous_usage_stats
        if not (choice.finish_reason or has_extras) and delta.scores is None:
            self._set_frame(choice, delta)
        return event

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        last = b""
        if error:
            last = data_event({"error": error.to_json()})
        elif self._options.include_usage:
            last = data_event(self._header | {"choices": [], "usage": _render_usage(choices)})
        return last + DONE

    def _set_frame(self, choice: Choice, last: Delta) -> None:
        """For the events that go on as `last` has ended, and so differ only in their text."""
        kind = choice.frame_kind = last.parts[-1].next_kind if last.parts else None
        sample = Delta(PLACEHOLDER, [], None, [Part(kind, PLACEHOLDER)] if kind else ())
        event = self._render_event(choice, sample).replace(b"%", b"%%")
        before, _, after = event.rpartition(encode(PLACEHOLDER))
        choice.frame = before + b"%b" + after

    def _render_event(self, choice: Choice, delta: Delta) -> bytes:
        chunk = self._header | {"choices": [self._render_choice(choice, delta)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = _render_usage([choice])
        return data_event(chunk)

    def _render_choice(self, choice: Choice, delta: Delta) -> Json:
        is_first = choice not in self._started
        rendered = {
            "index": choice.index,
            **self._render_text(delta.text, is_first),
            "logprobs": None if delta.scores is None else self._render_logprobs(delta.scores),
            "finish_reason": choice.finish_reason,
            "matched_stop": choice.matched_stop,
        }
        if self._has_token_ids:
            rendered |= dict.fromkeys(self.token_id_fields, delta.tokens)
        if self._has_prompt_ids and is_first:
            if (key := id(choice.prompt)) not in self._prompt_ids:
                self._prompt_ids[key] = Raw(encode(choice.prompt.tokens.tolist()))
            rendered["prompt_token_ids"] = self._prompt_ids[key]
        return rendered

    def _name_token(self, token: int) -> str:
        return spell_token(self._tokenizer, token).name


class Spelling(Struct, gc=False):
    name: str  # a token's text, or its bytes spelled out if they are part of a character
    data: Raw  # its bytes, as a JSON list


@cache
def spell_token(tokenizer: Tokenizer, token: int) -> Spelling:
    data = tokenizer.token_bytes(token)
    try:
        name = data.decode()
    except UnicodeDecodeError:
        name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return Spelling(name, Raw(encode(list(data))))


def _render_usage(choices: Sequence[Choice]) -> Json:
    usage = count_usage(choices)
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
