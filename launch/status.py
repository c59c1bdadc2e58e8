"""The file in which rank 0 tells a script its state, its pid and its URL, on one line.

torchrun exits non-zero after any signal, so only the state "stopped" marks a clean end.
"""

import os
from pathlib import Path
from typing import NamedTuple

STATUS_VARIABLE = "LOCKSTEP_STATUS_FILE"


class Status(NamedTuple):
    state: str  # "loading", "ready", "draining", "stopped" or "failed"
    pid: int
    url: str


def write_status(state: str, url: str) -> None:
    if path := os.environ.get(STATUS_VARIABLE):
        write_at_once(Path(path), f"{state} {os.getpid()} {url}\n")


def write_at_once(path: Path, text: str) -> None:
    """A reader never finds the file empty or half written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def read_status(path: Path) -> Status | None:
    if not path.exists():
        return None
    state, pid, url = path.read_text().split()
    return Status(state, int(pid), url)
