"""What every route translates its body to: checked prompts, and how to continue them."""

from array import array
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from serve.api.errors import BadField
from serve.api.limits import MAX_CHARS_PER_TOKEN, MAX_CHOICES, MAX_JOB_TOKENS
from serve.api.sampling import SamplingFields, not_in_vocabulary, resolve_sampling
from serve.api.served import ServedModel
from serve.request import Sampling
from serve.text.output import Syntax
from serve.text.stops import StopStrings


class Prompt(Struct, frozen=True):
    tokens: "array[int]"
    sampling: Sampling  # `max_tokens` may be 0: such a prompt never reaches the engine


class Job(Struct, frozen=True):
    prompts: list[Prompt]
    n: int = 1  # choices for each prompt
    stops: StopStrings | None = None
    keeps_stop: bool = False
    skips_special_tokens: bool = True
    syntax: Syntax | None = None  # with one, the output comes as parts instead of text


def make_job(
    model: ServedModel,
    fields: SamplingFields,
    prompts: Sequence[str | Sequence[int]],
    *,
    prompt_field: str,
    top_logprobs: int | None,
    default_max_tokens: int,
) -> Job:
    """Check everything that the engine relies on. A prompt is a text or a list of token ids."""
    n = fields.n or 1
    if len(prompts) * n > MAX_CHOICES:
        raise BadField(prompt_field, f"the number of prompts times n exceeds {MAX_CHOICES}")
    checked = []
    samplings: dict[int, Sampling] = {}  # by `max_tokens`, which most batches have only one of
    num_tokens = 0
    for prompt in prompts:
        tokens = _tokenize(model, prompt, prompt_field)
        if (num_tokens := num_tokens + n * len(tokens)) > MAX_JOB_TOKENS:
            raise BadField(prompt_field, f"the number of tokens times n exceeds {MAX_JOB_TOKENS}")
        max_tokens = _fit_output(model, fields, len(tokens), prompt_field, default_max_tokens)
        if max_tokens not in samplings:
            samplings[max_tokens] = resolve_sampling(
                fields, model.defaults, model.vocab_size, max_tokens, top_logprobs
            )
        checked.append(Prompt(tokens, samplings[max_tokens]))
    stops = {*([fields.stop] if isinstance(fields.stop, str) else fields.stop or ())} - {""}
    return Job(
        checked,
        n,
        StopStrings(stops) if stops else None,
        keeps_stop=bool(fields.no_stop_trim),
        skips_special_tokens=fields.skip_special_tokens is not False,
    )


def check_text_length(model: ServedModel, num_chars: int, field: str) -> None:
    """Spare the tokenizer a text that cannot fit: it needs far more memory than the text does."""
    if num_chars > MAX_CHARS_PER_TOKEN * model.engine.max_length:
        context = f"the context length of {model.engine.max_length} tokens"
        raise BadField(field, f"{num_chars} characters are too many for {context}")


def _tokenize(model: ServedModel, prompt: str | Sequence[int], field: str) -> "array[int]":
    if prompt and isinstance(prompt, str):
        check_text_length(model, len(prompt), field)
        prompt = model.tokenizer.encode(prompt)
    if not prompt or isinstance(prompt, str):
        raise BadField(field, "must not be empty")
    tokens = np.asarray(prompt, np.uint32)
    if tokens.max() >= model.vocab_size:
        raise not_in_vocabulary(field, model.vocab_size)
    return array("i", tokens.tobytes())


def _fit_output(
    model: ServedModel, fields: SamplingFields, length: int, prompt_field: str, default: int
) -> int:
    """The most tokens to generate after a prompt of this length."""
    field = "max_tokens" if fields.max_completion_tokens is None else "max_completion_tokens"
    wanted: int | None = getattr(fields, field)
    room = model.engine.max_length - length
    context = f"the context length of {model.engine.max_length} tokens"
    if room < (0 if wanted == 0 else 1):
        raise BadField(prompt_field, f"{length} tokens leave no room for output in {context}")
    if wanted is None:
        return min(default, room)
    if wanted > room:
        raise BadField(field, f"{wanted} tokens and the prompt's {length} exceed {context}")
    return wanted
