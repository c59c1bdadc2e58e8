"""What `/health` reports."""

from typing import NamedTuple


class Health(NamedTuple):
    state: str  # "loading", "ready", "stalled", "draining" or "failed"
    reason: str

    @property
    def is_ok(self) -> bool:
        return self.state == "ready"
