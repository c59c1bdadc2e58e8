"""POST /v1/completions"""

from msgspec import Raw

from serve.api.choice import Scored
from serve.api.job import Job, make_job
from serve.api.openai import MIN_LOGPROB, OpenAiBody, OpenAiReply
from serve.api.prompts import decode_prompts, holds_text
from serve.api.route import Reply
from serve.api.sampling import TopLogprobs
from serve.api.served import ServedModel
from serve.text.chat import Json

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: Raw
    logprobs: TopLogprobs | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return holds_text(bytes(self.prompt))

    def translate(self, model: ServedModel) -> tuple[Job, Reply]:
        job = make_job(
            model,
            self,
            decode_prompts(bytes(self.prompt), "prompt", model.vocab_size),
            prompt_field="prompt",
            top_logprobs=self.logprobs,
            default_max_tokens=DEFAULT_MAX_TOKENS,
        )
        return job, CompletionReply(model, self)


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
