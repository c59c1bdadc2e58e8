"""POST /v1/completions"""

from typing import Any

from serve.api.choice import Scored
from serve.api.job import Job, make_job
from serve.api.openai import MIN_LOGPROB, Json, OpenAiBody, OpenAiReply
from serve.api.route import Reply
from serve.api.sampling import TopLogprobs
from serve.api.served import ServedModel

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: TopLogprobs | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return any(isinstance(prompt, str) for prompt in self._list_prompts())

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        job = make_job(
            model,
            self,
            self._list_prompts(),
            prompt_field="prompt",
            top_logprobs=self.logprobs,
            default_max_tokens=DEFAULT_MAX_TOKENS,
        )
        return job, CompletionReply(model, self)

    def _list_prompts(self) -> list[Any]:
        prompt = self.prompt
        if prompt and isinstance(prompt, list) and not any(isinstance(p, int) for p in prompt):
            return prompt
        return [prompt]


class CompletionReply(OpenAiReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _render_text(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _render_logprobs(self, scores: list[Scored]) -> Json:
        return {
            "tokens": [self._name_token(score.token) for score in scores],
            "token_logprobs": [max(score.logprobs.chosen, MIN_LOGPROB) for score in scores],
            "top_logprobs": [self._render_top(score.logprobs.top) for score in scores],
            "text_offset": [score.offset for score in scores],
        }

    def _render_top(self, top: list[tuple[int, float]]) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token, logprob in top:  # of two tokens with one name, the likelier stays
            by_name.setdefault(self._name_token(token), max(logprob, MIN_LOGPROB))
        return by_name
