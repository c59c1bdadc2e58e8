"""SGLang's /generate: its replies, events and errors."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

from serve.api.choice import Choice, Delta
from serve.api.errors import ApiError, SchemaViolation
from serve.api.events import DONE, data_event
from serve.api.info import WEIGHT_VERSION
from serve.api.openai import MIN_LOGPROB
from serve.text.chat import Json
from serve.text.tokenizer import Tokenizer


class Style(NamedTuple):
    is_streamed: bool
    is_batch: bool
    is_incremental: bool  # an event has what is new, and not everything so far
    names_tokens: bool


class GenerateReply:
    def __init__(self, tokenizer: Tokenizer, style: Style, rids: list[tuple[str, str]]) -> None:
        self.is_streamed = style.is_streamed
        self.rids = rids  # for each choice: the name it came under, and its own
        self._tokenizer, self._style = tokenizer, style
        self._start_s = time.monotonic()
        # What each choice has streamed, as JSON, so that repeating it costs only a copy.
        self._streamed: dict[Choice, dict[str, bytes]] = defaultdict(dict)

    def whole(self, choices: Sequence[Choice]) -> bytes:
        items = [Raw(encode(self._render(c, self._list_gains(c, c.take())))) for c in choices]
        return encode(items if self._style.is_batch else items[0])

    def event(self, choice: Choice) -> bytes:
        gains = self._list_gains(choice, choice.take())
        if not self._style.is_incremental:
            streamed = self._streamed[choice]
            for name, gain in gains.items():
                streamed[name] = _extend(streamed.get(name, b""), gain)
                gains[name] = Raw(streamed[name])
        item = self._render(choice, gains)
        if self._style.is_batch:
            item["index"] = choice.index
        return data_event(item)

    def closing(self, choices: Sequence[Choice], error: ApiError | None) -> bytes:
        if error is None:
            return DONE
        details = {name: error.to_json()[name] for name in ("message", "type", "code")}
        details["retryable"] = error.status == 503
        return data_event({"error": details}) + DONE

    def _list_gains(self, choice: Choice, delta: Delta) -> Json:
        """The fields that grow with the output."""
        gains: Json = {"text": delta.text, "output_ids": delta.tokens}
        if (scores := delta.scores) is not None:
            gains["input_token_logprobs"] = []
            gains["output_token_logprobs"] = [
                self._render_logprob(score.token, score.logprobs.chosen) for score in scores
            ]
            if choice.prompt.sampling.top_logprobs:
                gains["input_top_logprobs"] = []
                gains["output_top_logprobs"] = [
                    [self._render_logprob(*top) for top in score.logprobs.top] for score in scores
                ]
        return gains

    def _render_logprob(self, token: int, logprob: float) -> tuple[float, int, str | None]:
        text = None
        if self._style.names_tokens:
            text = self._tokenizer.token_bytes(token).decode(errors="replace")
        return max(logprob, MIN_LOGPROB), token, text

    def _render(self, choice: Choice, gains: Json) -> Json:
        text, output_ids = gains.pop("text"), gains.pop("output_ids")
        meta_info = {
            "id": self.rids[choice.index][1],
            "finish_reason": None,
            "prompt_tokens": len(choice.prompt.tokens),
            "completion_tokens": choice.num_tokens,
            "cached_tokens": choice.num_cached_tokens,
            "reasoning_tokens": 0,
            "weight_version": WEIGHT_VERSION,
            **gains,
        }
        if choice.finish_reason:
            meta_info["finish_reason"] = _render_finish(choice)
            meta_info["e2e_latency"] = time.monotonic() - self._start_s
        return {"text": text, "output_ids": output_ids, "meta_info": meta_info}


def render_error(error: ApiError) -> Json:
    is_bare = isinstance(error, SchemaViolation)
    return {"error": error.message if is_bare else {"message": error.message}}


def _render_finish(choice: Choice) -> Json:
    if choice.finish_reason == "stop":
        return {"type": "stop", "matched": choice.matched_stop}
    if choice.finish_reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    return {"type": "length", "length": choice.num_tokens}


def _extend(encoded: bytes, more: str | list[Any]) -> bytes:
    """A JSON string or array, with more at its end."""
    if len(encoded) <= len(b"[]"):
        return encode(more)
    separator = b"," if more and isinstance(more, list) else b""
    return separator.join((memoryview(encoded)[:-1], encode(more)[1:]))
