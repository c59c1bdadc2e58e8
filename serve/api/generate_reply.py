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
from serve.api.openai import MIN_LOGPROB
from serve.api.served import ServedModel
from serve.request import Effort, Logprobs
from serve.text.chat import Json
from serve.text.reasoning import Reasoning, ReasoningCounter


class Style(NamedTuple):
    is_streamed: bool
    is_batch: bool
    is_incremental: bool  # an event has what is new, and not everything so far
    names_tokens: bool
    reasoning: Reasoning | None  # that the output begins with


class GenerateReply:
    def __init__(self, model: ServedModel, style: Style, ids: list[str]) -> None:
        self.is_streamed = style.is_streamed
        self._model, self._style, self._ids = model, style, ids
        self._start_s = time.monotonic()
        # What each choice has streamed, as JSON, so that repeating it costs only a copy.
        self._streamed: dict[Choice, dict[str, bytes]] = defaultdict(dict)
        self._prompts: dict[Choice, Json] = {}  # the `input_` lists, as JSON
        closer = style.reasoning.format.closer if style.reasoning else ""
        self._counters = [ReasoningCounter(closer) for _ in ids]

    def whole(self, choices: Sequence[Choice]) -> bytes:
        items = [
            Raw(encode(self._render(c, self._list_gains(c, c.take()) | self._list_prompt(c))))
            for c in choices
        ]
        return encode(items if self._style.is_batch else items[0])

    def opening(self, choice: Choice) -> bytes:
        lists = self._list_prompt(choice)
        self._prompts[choice] = {name: Raw(encode(values)) for name, values in lists.items()}
        return b""

    def event(self, choice: Choice) -> bytes:
        gains = self._list_gains(choice, choice.take())
        if not self._style.is_incremental:
            streamed = self._streamed[choice]
            for name, gain in gains.items():
                streamed[name] = _extend(streamed.get(name, b""), gain)
                gains[name] = Raw(streamed[name])
        if choice in self._prompts:
            gains |= (
                self._prompts.pop(choice) if self._style.is_incremental else self._prompts[choice]
            )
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
        if self._style.reasoning:
            self._counters[choice.index].add(map(self._model.tokenizer.token_bytes, delta.tokens))
        if (scores := delta.scores) is not None:
            gains |= self._list_logprobs(choice, "input", [])
            gains |= self._list_logprobs(choice, "output", [(s.token, s.logprobs) for s in scores])
        return gains

    def _list_prompt(self, choice: Choice) -> Json:
        if not (num_scored := choice.prompt.num_scored):
            return {}
        scores = choice.prompt_logprobs  # none, if the choice was aborted early
        padded = [*[None] * (num_scored - len(scores)), *scores]
        pairs = list(zip(choice.prompt.tokens[-num_scored:], padded, strict=True))
        return self._list_logprobs(choice, "input", pairs)

    def _list_logprobs(
        self, choice: Choice, side: str, scores: Sequence[tuple[int, Logprobs | None]]
    ) -> Json:
        sampling, render = choice.prompt.sampling, self._render_logprob
        lists: Json = {
            f"{side}_token_logprobs": [
                render(token, s.chosen if s else None) for token, s in scores
            ]
        }
        if sampling.top_logprobs:
            lists[f"{side}_top_logprobs"] = [
                s and [render(*top) for top in s.top] for _, s in scores
            ]
        if watched := sampling.watched_tokens:
            lists[f"{side}_token_ids_logprobs"] = [
                s and list(map(render, watched, s.watched)) for _, s in scores
            ]
        return lists

    def _render_logprob(self, token: int, logprob: float | None) -> tuple[object, int, str | None]:
        text = None
        if self._style.names_tokens:
            text = self._model.tokenizer.token_bytes(token).decode(errors="replace")
        return logprob and max(logprob, MIN_LOGPROB), token, text

    def _render(self, choice: Choice, gains: Json) -> Json:
        text, output_ids = gains.pop("text"), gains.pop("output_ids")
        meta_info = {
            "id": self._ids[choice.index],
            "finish_reason": None,
            "prompt_tokens": len(choice.prompt.tokens),
            "completion_tokens": choice.num_tokens,
            "cached_tokens": choice.num_cached_tokens,
            "reasoning_tokens": self._counters[choice.index].num_tokens,
            "weight_version": self._model.weights.version,
            "num_retractions": choice.effort.num_preemptions if choice.effort else 0,
            **gains,
        }
        if choice.finish_reason:
            meta_info["finish_reason"] = _render_finish(choice)
            meta_info["e2e_latency"] = time.monotonic() - self._start_s
            if choice.effort and choice.effort.num_steps:
                meta_info |= _render_speculation(choice.effort)
        return {"text": text, "output_ids": output_ids, "meta_info": meta_info}


def render_error(error: ApiError) -> Json:
    is_bare = isinstance(error, SchemaViolation)
    return {"error": error.message if is_bare else {"message": error.message}}


def _render_speculation(effort: Effort) -> Json:
    return {
        "spec_verify_ct": effort.num_steps,
        "spec_accept_length": 1 + effort.num_accepted_drafts / effort.num_steps,
        "spec_accept_rate": effort.num_accepted_drafts / max(effort.num_drafts, 1),
        "spec_num_correct_drafts": effort.num_accepted_drafts,
        "spec_num_proposed_drafts": effort.num_drafts,
    }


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
