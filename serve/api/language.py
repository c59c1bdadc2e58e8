"""Loads what the routes need beside the engine: the tokenizer and what derives from it."""

import logging
from pathlib import Path
from typing import NamedTuple

from launch.errors import LaunchError
from serve.api.sampling import SamplingDefaults, load_sampling_defaults
from serve.config import Config
from serve.download import Folders
from serve.grammar.vocabulary import Vocabulary
from serve.text.tokenizer import Tokenizer, load_tokenizer, make_empty_tokenizer

log = logging.getLogger(__name__)


class Language(NamedTuple):
    tokenizer: Tokenizer
    defaults: SamplingDefaults
    vocabulary: Vocabulary | None


def read_chat_template(name: str | None) -> str | None:
    if name is None:
        return None
    remedy = "Give it a Jinja file, or leave it out to use the model's own template"
    path = Path(name).expanduser()
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        problem = f"{name} is no readable file, and there are no built-in templates"
        raise LaunchError(f"--chat-template: {problem}. {remedy}") from error
    if path.suffix == ".json" or "messages" not in source:
        raise LaunchError(f"--chat-template: {name} is no Jinja template of messages. {remedy}")
    return source


def load_language(
    config: Config, folders: Folders, template: str | None, vocab_size: int
) -> Language:
    try:
        if config.skip_tokenizer_init:
            tokenizer = make_empty_tokenizer()
        else:
            tokenizer = load_tokenizer(folders.tokenizer, config.trust_remote_code, template)
        is_neutral = config.sampling_defaults == "openai"
        overrides = config.json_model_override_args
        defaults = load_sampling_defaults(folders.model, tokenizer, overrides, is_neutral)
    except (OSError, ValueError) as error:
        detail = " ".join(str(error).split())
        raise LaunchError(f"cannot load the tokenizer or generation settings: {detail}") from error
    if problem := tokenizer.chat.find_syntax_error():
        if template:
            raise LaunchError(f"--chat-template: {problem}")
        remedy = "Chats will be refused unless --chat-template names another"
        log.warning("The model's chat template has an error on %s. %s", problem, remedy)
    eos_tokens = [token for token in defaults.eos_tokens if 0 <= token < vocab_size]
    if config.skip_tokenizer_init or not eos_tokens:
        return Language(tokenizer, defaults, None)
    return Language(tokenizer, defaults, Vocabulary(tokenizer, vocab_size, eos_tokens))
