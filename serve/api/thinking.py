"""A client's wishes about reasoning."""

from typing import Literal

from msgspec import Struct

from serve.api.errors import BadField
from serve.text.reasoning import Reasoning

# A model can only be told whether to reason, so the one effort is its usual one.
ReasoningEffort = Literal["none", "medium"]


class Thinking(Struct, frozen=True):
    field: str  # of the body
    mode: Literal["enabled", "adaptive", "disabled"]  # "adaptive" suits any model

    def to_variables(self) -> dict[str, bool]:
        """Qwen's templates read the first name, and DeepSeek's the second."""
        return dict.fromkeys(("enable_thinking", "thinking"), self.mode != "disabled")

    def check(self, reasoning: Reasoning | None) -> None:
        """`reasoning` is what can follow a prompt that was made with these variables."""
        if self.mode == "enabled" and not reasoning:
            raise BadField(self.field, "this model does not reason here; see --reasoning-parser")
        if self.mode == "disabled" and reasoning and reasoning.is_open:
            raise BadField(self.field, "this model always reasons")


def read_effort(field: str, effort: ReasoningEffort | None) -> Thinking | None:
    return Thinking(field, "disabled" if effort == "none" else "enabled") if effort else None
