"""The output file, which is also the only record of a job's progress.

Each result's id names its job and its line, so no second file can fall out of step with this one.
"""

import fcntl
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from launch.errors import LaunchError
from serve.batch.requests import BadLine

RESULT_ID = re.compile(r"batch_req_([0-9a-f]+)_([0-9a-f]+)_(\d+of\d+)_(\d+)")


class Origin(NamedTuple):
    """What makes two runs the same job."""

    input: str  # a digest
    model: str  # a digest
    shard: str  # such as "0of4"

    @property
    def id_prefix(self) -> str:
        return f"batch_req_{self.input}_{self.model}_{self.shard}_"


class Result(NamedTuple):
    number: int
    custom_id: str | None
    outcome: bytes | BadLine  # the bytes are a reply's body


class Recorded(Struct):
    id: str
    error: dict[str, Any] | None


class ResultFile:
    """Locked while it is open, and only ever appended to. Every method blocks."""

    def __init__(self, path: Path, origin: Origin, last_number: int) -> None:
        if path.exists() and not path.is_file():
            raise LaunchError(f"--batch-output {path} is not a regular file")
        self._path, self._origin = path, origin
        self.is_done = bytearray(last_number + 1)  # by line number
        self.num_results = self.num_errors = 0
        self._file = path.open("a+b")
        try:
            self._lock()
            self._resume()
        except BaseException:
            self._file.close()
            raise

    def append(self, results: list[Result]) -> None:
        self._file.writelines(map(self._render, results))
        self._file.flush()
        for number, _, outcome in results:
            self._count(number, isinstance(outcome, BadLine))

    def sync(self) -> None:
        os.fsync(self._file)

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._refuse("is being written by a job that is still running") from None

    def _resume(self) -> None:
        self._file.seek(0)
        for position, data in enumerate(self._file, 1):
            if not data.endswith(b"\n") and self._could_be_ours(data):  # torn by a kill
                self._file.truncate(self._file.tell() - len(data))
            else:
                self._recall(position, data)

    def _could_be_ours(self, data: bytes) -> bool:
        start = b'{"id":"' + self._origin.id_prefix.encode()
        return start.startswith(data[: len(start)].rstrip(b"\0"))  # a crashed node can leave zeros

    def _recall(self, position: int, data: bytes) -> None:
        stranger = f"holds something other than a result of this job on line {position}"
        try:
            recorded = msgspec.json.decode(data, type=Recorded)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._refuse(stranger) from None
        if not (match := RESULT_ID.fullmatch(recorded.id)):
            raise self._refuse(stranger)
        self._check_origin(Origin(match[1], match[2], match[3]))
        number = int(match[4])
        if number >= len(self.is_done) or self.is_done[number] or not data.endswith(b"\n"):
            raise self._refuse(f"has been edited: line {position} is repeated or altered")
        self._count(number, recorded.error is not None)

    def _check_origin(self, found: Origin) -> None:
        if found.input != self._origin.input:
            raise self._refuse("holds the results of a different input")
        if found.model != self._origin.model:
            raise self._refuse("holds the results of a different model")
        if found.shard != self._origin.shard:
            shard = found.shard.replace("of", "/")
            raise self._refuse(f"holds the results of a different shard, {shard}")

    def _count(self, number: int, is_error: bool) -> None:
        self.is_done[number] = True
        self.num_results += 1
        self.num_errors += is_error

    def _render(self, result: Result) -> bytes:
        number, custom_id, outcome = result
        name = f"{self._origin.id_prefix}{number}"
        record: dict[str, Any] = {"id": name, "custom_id": custom_id, "response": None}
        if isinstance(outcome, BadLine):
            message = f"line {number}: {outcome.message}"
            record["error"] = msgspec.structs.asdict(outcome) | {"message": message, "line": number}
        else:
            record["response"] = {"status_code": 200, "request_id": name, "body": Raw(outcome)}
            record["error"] = None
        return msgspec.json.encode(record) + b"\n"

    def _refuse(self, problem: str) -> LaunchError:
        return LaunchError(f"--batch-output {self._path} {problem}. Choose another file")
