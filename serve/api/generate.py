"""SGLang's POST and PUT /generate: the request."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, field
from msgspec.structs import replace

from serve.api.errors import BadField, refuse
from serve.api.generate_reply import GenerateReply, Style
from serve.api.job import Job, make_job
from serve.api.limits import MAX_CHOICES, MAX_JOB_TOKENS, MAX_RID_CHARS
from serve.api.prompts import LISTS_OF_IDS, decode_id_lists
from serve.api.sampling import Count, SamplingFields, Seed, TopLogprobs
from serve.api.served import ServedModel

DEFAULT_MAX_TOKENS = 128
NULL = Raw(b"null")
NATIVE_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}

Rid = Annotated[str, Meta(min_length=1, max_length=MAX_RID_CHARS)]
Prompts = Sequence[str | Sequence[int]]


class SamplingParams(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    # Here null is not the default: it asks for the rest of the context.
    max_tokens: Count | UnsetType | None = field(default=UNSET, name="max_new_tokens")  # type: ignore[assignment]
    min_tokens: Count | None = field(default=None, name="min_new_tokens")
    seed: Seed | None = field(default=None, name="sampling_seed")
    spaces_between_special_tokens: bool | None = None  # means nothing to a fast tokenizer
    stream_interval: Count | None = None  # a stream merges tokens by itself when it is behind

    custom_params: Any = None
    ebnf: Any = None
    json_schema: Any = None
    regex: Any = None
    stop_regex: Any = None
    structural_tag: Any = None

    def __post_init__(self) -> None:
        refuse(self, "ebnf", "json_schema", "regex", "structural_tag", "stop_regex")
        refuse(self, "custom_params", "max_completion_tokens")


class GenerateBody(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: Raw = NULL
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    rid: Rid | list[Rid] | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: TopLogprobs | None = None
    return_text_in_logprobs: bool | None = None

    audio_data: Any = None
    cache_salt: Any = None
    custom_logit_processor: Any = None
    extra_key: Any = None
    image_data: Any = None
    input_embeds: Any = None
    lora_path: Any = None
    priority: Any = None
    return_hidden_states: Any = None
    return_routed_experts: Any = None
    session_params: Any = None
    token_ids_logprob: Any = None
    video_data: Any = None

    def __post_init__(self) -> None:
        refuse(self, "audio_data", "image_data", "video_data", "input_embeds", "lora_path")
        refuse(self, "return_hidden_states", "return_routed_experts", "token_ids_logprob")
        refuse(self, "cache_salt", "extra_key", "priority", "session_params")
        refuse(self, "custom_logit_processor")

    @property
    def needs_tokenizer(self) -> bool:
        return self.text is not None

    def translate(self, model: ServedModel) -> tuple[Job, GenerateReply]:
        prompts, is_batch = self._read_prompts(model)
        if isinstance(self.sampling_params, list):
            job = self._make_mixed_job(model, prompts, self.sampling_params)
        else:
            job = self._make_job(model, prompts, self.sampling_params or SamplingParams())
        start = self.logprob_start_len if self.return_logprob else None
        if start is not None and any(0 <= start < len(prompt.tokens) for prompt in job.prompts):
            raise BadField("logprob_start_len", "must be -1: prompt logprobs are not supported")
        style = Style(
            is_streamed=bool(self.stream),
            is_batch=is_batch or job.n > 1,
            is_incremental=bool(model.settings.get("incremental_streaming_output")),
            names_tokens=bool(self.return_text_in_logprobs),
        )
        return job, GenerateReply(model.tokenizer, style, self._name_choices(job, style.is_batch))

    @property
    def _prompt_field(self) -> str:
        return "input_ids" if self.text is None else "text"

    def _read_prompts(self, model: ServedModel) -> tuple[Prompts, bool]:
        """The prompts, and whether they came as a batch."""
        if (self.text is None) == (self.input_ids == NULL):
            raise BadField("text", "exactly one of text and input_ids is required")
        if isinstance(self.text, str):
            return [self.text], False
        if self.text is not None:
            return self.text or [""], True
        ids = bytes(self.input_ids)
        return decode_id_lists(ids, "input_ids", model.vocab_size), bool(LISTS_OF_IDS.match(ids))

    def _make_job(self, model: ServedModel, prompts: Prompts, params: SamplingParams) -> Job:
        is_unset = params.max_tokens is UNSET
        try:
            return make_job(
                model,
                replace(params, max_tokens=None) if is_unset else params,
                prompts,
                prompt_field=self._prompt_field,
                top_logprobs=(self.top_logprobs_num or 0) if self.return_logprob else None,
                default_max_tokens=DEFAULT_MAX_TOKENS if is_unset else model.engine.max_length,
            )
        except BadField as error:
            raise error.rename(NATIVE_NAMES) from None

    def _make_mixed_job(
        self, model: ServedModel, prompts: Prompts, params: list[SamplingParams]
    ) -> Job:
        """Each prompt has settings of its own, but for those that a job has only once."""
        if len(params) != len(prompts):
            raise BadField("sampling_params", f"a list needs {len(prompts)} entries, one a prompt")
        for name in ("n", "stop", "no_stop_trim", "skip_special_tokens"):
            if any(getattr(other, name) != getattr(params[0], name) for other in params):
                raise BadField("sampling_params", f"{name} must be the same in every entry")
        if len(prompts) * (params[0].n or 1) > MAX_CHOICES:
            raise BadField("sampling_params", f"the entries times n exceed {MAX_CHOICES}")
        jobs = [self._make_job(model, [p], own) for p, own in zip(prompts, params, strict=True)]
        if sum(job.n * len(job.prompts[0].tokens) for job in jobs) > MAX_JOB_TOKENS:
            raise BadField(self._prompt_field, f"the tokens times n exceed {MAX_JOB_TOKENS}")
        return replace(jobs[0], prompts=[job.prompts[0] for job in jobs])

    def _name_choices(self, job: Job, is_batch: bool) -> list[tuple[str, str]]:
        """For each choice, the `rid` that it came under, and its own id."""
        if isinstance(self.rid, list):
            if len(self.rid) != len(job.prompts):
                raise BadField("rid", f"a list needs {len(job.prompts)} entries, one a prompt")
            rids, count, is_numbered = self.rid, job.n, job.n > 1
        else:
            rids = [self.rid or secrets.token_hex(16)]
            count, is_numbered = len(job.prompts) * job.n, is_batch
        return [(rid, f"{rid}_{i}" if is_numbered else rid) for rid in rids for i in range(count)]
