"""What the routes need to know of the model."""

from dataclasses import dataclass, field
from typing import Any

from serve.api.sampling import SamplingDefaults
from serve.engine import Engine
from serve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    name: str
    root: str  # the Hub id or folder that it came from
    engine: Engine
    tokenizer: Tokenizer
    vocab_size: int  # the model's, which may exceed the tokenizer's
    defaults: SamplingDefaults
    settings: dict[str, Any] = field(default_factory=dict)  # the options in force, but no secret
