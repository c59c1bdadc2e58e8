"""What the routes need to know of the model."""

from dataclasses import dataclass, field
from typing import Any

from serve.api.errors import BadField
from serve.api.sampling import SamplingDefaults
from serve.engine import Engine
from serve.grammar.vocabulary import Vocabulary
from serve.text.tokenizer import Tokenizer


@dataclass
class Weights:
    """Those being served, which an update replaces."""

    path: str | None = None  # None until then
    version: str = "default"  # SGLang's name for the weights that a server started with


@dataclass(frozen=True)
class ServedModel:
    name: str
    root: str  # the Hub id or folder that it came from
    engine: Engine
    tokenizer: Tokenizer
    vocab_size: int  # the model's, which may exceed the tokenizer's
    defaults: SamplingDefaults
    settings: dict[str, Any] = field(default_factory=dict)  # the options in force, but no secret
    vocabulary: Vocabulary | None = None  # for grammars
    weights: Weights = field(default_factory=Weights)

    @property
    def has_text(self) -> bool:
        return not self.settings.get("skip_tokenizer_init")

    def require_text(self, field: str) -> None:
        if not self.has_text:
            raise BadField(field, "needs the tokenizer, which --skip-tokenizer-init has left out")
