"""One sequence's output, turned into text and kept until a reply takes it."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from serve.api.job import Job, Prompt
from serve.grammar.stop_patterns import PatternScanner
from serve.request import Effort, Logprobs, Output
from serve.text.detokenizer import Detokenizer
from serve.text.output import OutputParser
from serve.text.parts import Kind, Part
from serve.text.stops import StopScanner
from serve.text.tokenizer import Tokenizer


class Scored(Struct, gc=False):
    token: int
    offset: int  # characters of the choice's text before it
    logprobs: Logprobs


class Delta(Struct, gc=False):
    """What a choice gained since it was last asked. Its tokens include those of a stop."""

    text: str
    tokens: list[int]
    scores: list[Scored] | None  # if logprobs were asked for
    parts: Sequence[Part] = ()  # in place of the text, if the job has a syntax


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Choice:
    """A stream takes a delta after each step, and any other reply one at the end.

    Between two of its tokens a stream falls out of the CPU's cache, so a token costs by the objects
    that it touches. That is why its path has slots, and few containers.
    """

    __slots__ = (
        *("_detokenizer", "_keeps_stop", "_num_chars", "_parser", "_scanner", "_scores", "_text"),
        *("_tokens", "effort", "finish_reason", "frame", "frame_kind", "has_news", "index"),
        *("is_retired", "matched_stop", "num_cached_tokens", "num_reasoning_tokens", "num_tokens"),
        *("owes_prompt", "prompt", "prompt_logprobs"),
    )

    def __init__(self, index: int, prompt: Prompt, job: Job, tokenizer: Tokenizer) -> None:
        self.index = index
        self.prompt = prompt
        self.finish_reason: str | None = None
        self.matched_stop: int | str | None = None
        self.num_tokens = 0
        self.num_cached_tokens = 0
        self.num_reasoning_tokens = 0
        self.effort: Effort | None = None
        self.prompt_logprobs: Sequence[Logprobs] = ()
        self.has_news = False
        self.is_retired = False  # its request has left the engine
        self.frame = b""  # the reply's template for an event that has only text
        self.frame_kind: Kind | None = None  # of the part with that text, if the output is parsed
        self.owes_prompt = bool(prompt.echo or prompt.num_scored)  # until a stream has rendered it
        self._detokenizer = Detokenizer(tokenizer, job.skips_special_tokens, job.markers)
        self._parser = OutputParser(job.syntax) if job.syntax else None
        self._scanner = StopScanner(job.stops) if job.stops else None
        if job.stop_patterns:
            self._scanner = PatternScanner(job.stops, job.stop_patterns)
        self._keeps_stop = job.keeps_stop
        self._num_chars = len(prompt.echo.text) if prompt.echo else 0
        self._text = ""
        self._tokens: list[int] | None = None
        self._scores: list[Scored] | None = None if prompt.sampling.top_logprobs is None else []

    @property
    def num_untaken(self) -> int:
        return len(self._tokens or ())

    def add(self, output: Output) -> None:
        """Take in a step's tokens, up to the one that completes a stop string or the only call."""
        self.has_news = True
        if not self.num_tokens:
            self.num_cached_tokens, self.effort = output.num_cached_tokens, output.effort
            self.prompt_logprobs = output.prompt_logprobs or ()
        finish = output.finish
        stop_token = output.tokens[-1] if finish and finish.reason == "stop" else None
        if self._tokens is None:
            self._tokens = []
        for position, token in enumerate(output.tokens):
            self.num_tokens += 1
            self._tokens.append(token)
            if output.logprobs and self._scores is not None:
                self._scores.append(Scored(token, self._num_chars, output.logprobs[position]))
            if token != stop_token or self._keeps_stop:
                self._add_text(self._detokenizer.step(token))
                if self.finish_reason:
                    return
        if finish:
            self._add_text(self._detokenizer.flush())
            if not self.finish_reason:
                self.finish_reason, self.matched_stop = finish.reason, stop_token
                if self._parser:
                    self._parse(self._parser, self._held_text)
                else:
                    self._text += self._held_text

    def take(self) -> Delta:
        delta = Delta(self._text, self._tokens or [], self._scores)
        self._text, self._tokens, self.has_news = "", None, False
        if self._scores is not None:
            self._scores = []
        if self._parser:
            delta.parts = self._parser.take()
        return delta

    def take_parts(self) -> Sequence[Part]:
        """The news as parts, whether or not the job has a syntax."""
        delta = self.take()
        return [Part("content", delta.text)] if delta.text else delta.parts

    @property
    def _held_text(self) -> str:
        return self._scanner.held if self._scanner else ""

    def _add_text(self, text: str) -> None:
        self._num_chars += len(text)
        if scanner := self._scanner:
            text = scanner.feed(text, self.num_tokens >= self.prompt.sampling.min_tokens)
            if scanner.matched:
                self.finish_reason, self.matched_stop = "stop", scanner.matched
                text += scanner.trimmed if self._keeps_stop else ""
        if self._parser:
            self._parse(self._parser, text)
        else:
            earlier, self._text = self._text, ""  # with no other reference, it grows in place
            earlier += text
            self._text = earlier

    def _parse(self, parser: OutputParser, text: str) -> None:
        was_reasoning = parser.is_reasoning
        parser.feed(text)
        if was_reasoning or parser.is_reasoning:
            self.num_reasoning_tokens = self.num_tokens
        if self.finish_reason or parser.is_done:
            parser.finish()
            if self.finish_reason in (None, "stop"):
                self.finish_reason = "tool_calls" if parser.has_whole_calls else "stop"


def count_usage(choices: Iterable[Choice]) -> Usage:
    """A prompt counts once, as its first choice found it in the cache. Its choices are adjacent."""
    usage, prompt = Usage(), None
    for choice in choices:
        usage.completion_tokens += choice.num_tokens
        usage.reasoning_tokens += choice.num_reasoning_tokens
        if choice.prompt is not prompt:
            prompt = choice.prompt
            usage.prompt_tokens += len(prompt.tokens)
            usage.cached_tokens += choice.num_cached_tokens
    return usage
