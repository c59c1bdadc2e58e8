"""The file in which a node's first rank tells a script its state, pid and URL, on one line.

torchrun exits non-zero after any signal, so only the state "stopped" marks a clean end.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple

STATUS_VARIABLE = "LOCKSTEP_STATUS_FILE"

logger = logging.getLogger(__name__)


class Status(NamedTuple):
    state: str  # "loading", "ready", "draining", "stopped", "failed" or "following"
    pid: int
    url: str


def write_status(state: str, url: str = "-") -> None:
    if path := os.environ.get(STATUS_VARIABLE):
        try:
            write_at_once(Path(path), f"{state} {os.getpid()} {url}\n")
        except OSError as error:  # a drain must go on without it
            logger.warning("Cannot write the status file %s: %s", path, error.strerror)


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
