"""From a conversation to a prompt's tokens."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

# DeepSeek's turn markers have this shape, but are not declared special.
TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class TemplateError(Exception):
    """The model's chat template cannot render this conversation."""


class ChatTemplate:
    """Only the template and the assistant's turns can write control tokens. Others write text."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._controls = ControlTokens(pretrained.backend_tokenizer)
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        # As variables, these would steer Transformers, or even replace the template.
        self.reserved_names = frozenset({*parameters, "self", "messages", "conversations"})

    def encode(self, messages: Sequence[dict[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """The tokens that ask for the assistant's next turn. BOS is the template's to write."""
        if not self._pretrained.chat_template:
            raise TemplateError("this model has no chat template; use /v1/completions")
        quoted = [self._quote(message) for message in messages]
        try:
            text = self._pretrained.apply_chat_template(
                quoted, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(f"the model's chat template refused them: {error}") from error
        return self._controls.encode(text)

    def _quote(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "assistant":
            return message
        return {
            key: self._controls.quote(value) if isinstance(value, str) else value
            for key, value in message.items()
        }


class ControlTokens:
    """Tells control tokens from quotations of them, by a secret mark before each quotation.

    A text with quotations goes to a twin of the tokenizer, which knows the control tokens only by
    marked names. So the marks are first moved from the quotations to the real ones.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._mark = secrets.token_hex(16)
        self._twin = tokenizers.Tokenizer(backend.model)  # shares the vocabulary
        self._twin.normalizer = backend.normalizer
        self._twin.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        names = {t.content for t in added.values() if t.special or TURN_MARKER.fullmatch(t.content)}
        for entry in added.values():
            if entry.content in names:
                entry.content = self._mark + entry.content
        self._twin.add_tokens(list(added.values()))
        self._original = {self._twin.token_to_id(t.content): token for token, t in added.items()}
        any_name = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._name = re.compile(any_name)
        self._marked_name = re.compile(f"({self._mark})?({any_name})")

    def quote(self, text: str) -> str:
        return self._name.sub(lambda match: self._mark + match[0], text)

    def encode(self, text: str) -> list[int]:
        if self._mark not in text:
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        text = self._marked_name.sub(lambda m: m[2] if m[1] else self._mark + m[2], text)
        tokens = self._twin.encode_batch_fast([text])[0].ids
        return [self._original.get(token, token) for token in tokens]
