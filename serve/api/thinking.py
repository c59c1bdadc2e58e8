"""A client's wishes about reasoning, for the routes that have a field for them."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from serve.api.errors import BadField
from serve.api.job import Job


class Thinking(Struct, frozen=True):
    field: str  # of the body
    mode: Literal["enabled", "adaptive", "disabled"]  # "adaptive" suits any model
    max_tokens: int | None = None

    def to_variables(self) -> dict[str, bool]:
        """Qwen's templates read the first name, and DeepSeek's the second."""
        return dict.fromkeys(("enable_thinking", "thinking"), self.mode != "disabled")

    def apply(self, job: Job) -> Job:
        """`job` has a prompt that was made with these variables."""
        if not (job.syntax and job.syntax.reasoning):
            if self.mode == "enabled":
                problem = "this model does not reason here; see --reasoning-parser"
                raise BadField(self.field, problem)
            return job
        if self.mode == "disabled" and job.syntax.reasoning.is_open:
            raise BadField(self.field, "this model always reasons")
        return replace(job, syntax=replace(job.syntax, max_reasoning_tokens=self.max_tokens))
