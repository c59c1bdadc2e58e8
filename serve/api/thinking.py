"""A client's wishes about reasoning."""

from typing import Literal

from msgspec import Struct

from serve.api.errors import BadField
from serve.text.reasoning import Reasoning

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"]
Mode = Literal["enabled", "adaptive", "disabled"]  # "adaptive" suits any model


class Thinking(Struct, frozen=True):
    field: str  # of the body
    mode: Mode
    effort: ReasoningEffort | None = None

    def to_variables(self) -> dict[str, object]:
        """Qwen's templates read the first name, and DeepSeek's the second."""
        switches = dict.fromkeys(("enable_thinking", "thinking"), self.mode != "disabled")
        return {**switches, **({"reasoning_effort": self.effort} if self.effort else {})}

    def check(self, reasoning: Reasoning | None, template: str) -> None:
        """`reasoning` is what can follow a prompt that was made with these variables."""
        is_read = self.effort and "reasoning_effort" in template
        if self.mode == "enabled" and not (reasoning or is_read):
            raise BadField(self.field, "this model does not reason here; see --reasoning-parser")
        if self.mode == "disabled" and reasoning and reasoning.is_open:
            raise BadField(self.field, "this model always reasons")


def read_effort(field: str, effort: ReasoningEffort | None) -> Thinking | None:
    return effort and Thinking(field, "disabled" if effort == "none" else "enabled", effort)


class ReasoningWish(Struct, forbid_unknown_fields=True):
    """Chat's `reasoning`, as OpenRouter has it, and its `thinking`, as DeepSeek has."""

    type: Mode | None = None
    enabled: bool | None = None
    effort: ReasoningEffort | None = None

    def read(self, field: str, effort: ReasoningEffort | None) -> Thinking | None:
        """Its own effort wins over the one that is given, and a switch over both."""
        effort, mode = self.effort or effort, self.type
        if self.enabled is not None:
            mode = mode or ("enabled" if self.enabled else "disabled")
        return Thinking(field, mode, effort) if mode else read_effort(field, effort)
