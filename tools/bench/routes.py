"""How to ask each generating route for a stream, and how to tell that a read carries text."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
Prompt = list[int] | str

TOOL = {"function": {"name": "look_up", "parameters": {"type": "object"}}, "type": "function"}


class Route(NamedTuple):
    path: str
    make_body: Callable[[Prompt, int, Json], Json]  # from the prompt, the length and the sampling
    text_field: str

    @property
    def has_text(self) -> Callable[[bytes], object]:
        return re.compile(rf'"{self.text_field}": ?"[^"]'.encode()).search


def _openai(length: int, sampling: Json) -> Json:
    usage = {"include_usage": True}
    return {"max_tokens": length, "ignore_eos": True, "stream_options": usage, **sampling}


def _completion(prompt: Prompt, length: int, sampling: Json) -> Json:
    return {"prompt": prompt, **_openai(length, sampling)}


def _chat(prompt: Prompt, length: int, sampling: Json) -> Json:
    return {"messages": [{"role": "user", "content": prompt}], **_openai(length, sampling)}


def _chat_with_tools(prompt: Prompt, length: int, sampling: Json) -> Json:
    return _chat(prompt, length, sampling) | {"tools": [TOOL]}


def _generate(prompt: Prompt, length: int, sampling: Json) -> Json:
    params = {"max_new_tokens": length, "ignore_eos": True, **sampling}
    return {"text": prompt, "sampling_params": params}


def _response(prompt: Prompt, length: int, sampling: Json) -> Json:
    return {"input": prompt, "max_output_tokens": length, "ignore_eos": True, **sampling}


ROUTES = {
    "completions": Route("/v1/completions", _completion, "text"),
    "chat": Route("/v1/chat/completions", _chat, "content"),
    "tools": Route("/v1/chat/completions", _chat_with_tools, "content"),
    "generate": Route("/generate", _generate, "text"),
    "responses": Route("/v1/responses", _response, "delta"),
    "messages": Route("/v1/messages", _chat, "text"),  # cannot ignore EOS
}


def choose_route(prompt: list[int] | str) -> Route:
    return ROUTES["chat" if isinstance(prompt, str) else "completions"]
