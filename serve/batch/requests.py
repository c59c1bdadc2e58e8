"""The input file: one request a line, in OpenAI's batch format."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from launch.errors import LaunchError

PADDING = " \t\n\ufeff"  # files that were joined have a byte order mark on later lines too


class Envelope(Struct):
    """Only the id is checked here, so that any other mistake is reported under it."""

    custom_id: str
    method: Any = "POST"
    url: Any = None
    body: Raw = Raw()


class BadLine(Struct):
    code: str
    message: str
    param: str | None = None


class Line(NamedTuple):
    number: int  # as an editor counts, from 1
    content: Envelope | BadLine


class RequestFile:
    """Read once to count and identify it, and once more to run it. Every method blocks."""

    def __init__(self, path: Path, shard: tuple[int, int]) -> None:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise LaunchError(f"--batch-input {path} {problem}")
        self._path, self._shard = path, shard
        self._file = path.open(encoding="utf-8", errors="surrogateescape")
        self._version = self._read_version()
        self._first_uses: dict[int, int] = {}  # for each line that repeats an id
        self.num_lines = 0  # in this shard
        self.last_number = 0
        self.digest = self._survey()

    def read(self, is_done: bytearray) -> Iterator[Line]:
        """This shard's lines, but for those whose number is marked."""
        for number, data, is_ours in self._scan():
            if is_ours and number <= self.last_number and not is_done[number]:
                content = _decode(data)
                if isinstance(content, Envelope) and (first := self._first_uses.get(number)):
                    message = f"{content.custom_id!r} is already the custom_id of line {first}"
                    content = BadLine("duplicate_custom_id", message, "custom_id")
                yield Line(number, content)

    def check_unchanged(self) -> None:
        if self._read_version() != self._version:
            raise LaunchError(f"--batch-input {self._path} was changed while the job ran")

    def close(self) -> None:
        self._file.close()

    def _survey(self) -> str:
        """Ids are compared across all shards, whose results will be joined."""
        digest = hashlib.sha256()
        numbers: dict[str, int] = {}
        first_problem = ""
        for number, data, is_ours in self._scan():
            digest.update(b"%d %b\n" % (number, data))
            self.num_lines += is_ours
            self.last_number = number
            content = _decode(data)
            if isinstance(content, BadLine):
                first_problem = first_problem or f" (line {number}: {content.message})"
            elif (first := numbers.setdefault(content.custom_id, number)) != number:
                self._first_uses[number] = first
        if not numbers:
            raise LaunchError(
                f"--batch-input {self._path} holds no request{first_problem}. It must be UTF-8 "
                "text, with one JSON object of custom_id, method, url and body on each line"
            )
        return digest.hexdigest()

    def _scan(self) -> Iterator[tuple[int, bytes, bool]]:
        """Each line that is not blank: its number, its bytes, and whether this shard has it."""
        shard, num_shards = self._shard
        self._file.seek(0)
        texts = (text.strip(PADDING) for text in self._file)
        filled = ((number, text) for number, text in enumerate(texts, 1) if text)
        for index, (number, text) in enumerate(filled):
            yield number, text.encode(errors="surrogateescape"), index % num_shards == shard

    def _read_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _decode(data: bytes) -> Envelope | BadLine:
    try:
        return msgspec.json.decode(data, type=Envelope)
    except msgspec.ValidationError as error:
        return BadLine("invalid_request", str(error))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return BadLine("invalid_json_line", str(error))
