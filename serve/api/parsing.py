"""From a body's bytes to a typed record, or to an error that names the field at fault."""

import json
import re
from contextlib import suppress
from typing import TypeVar

import msgspec
import numpy as np

from serve.api.errors import BadField
from serve.api.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH

T = TypeVar("T")

LOCATED = re.compile(r"(?P<problem>.*) - at (`key` in )?`\$\.(?P<path>(?P<field>\w+).*)`", re.S)
MISSING = re.compile(r"Object missing required field `(\w+)`")
MAX_DIAGNOSED_BYTES = 2**20  # a second, slower parse of more would hold the GIL too long
NOT_STRUCTURE = bytes({*range(256)} - {*b'"[]{}'})


def parse(data: bytes, record: type[T]) -> T:
    check_nesting(data, "body")
    try:
        return msgspec.json.decode(data, type=record)
    except msgspec.ValidationError as error:
        raise _explain_mismatch(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if len(data) <= MAX_DIAGNOSED_BYTES and (field := _find_unrepresentable(data)):
            raise BadField(field, "holds NaN, an infinity or invalid Unicode") from None
        raise BadField("body", str(error)) from None


def check_nesting(data: bytes, field: str) -> None:
    """Refuse JSON that would exhaust the stack or the memory, before any of it is built."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, NOT_STRUCTURE), np.uint8)
    if len(marks) <= MAX_JSON_DEPTH:
        return
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise BadField(field, f"has more than {MAX_JSON_CONTAINERS} arrays and objects")
    depths = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1).cumsum()
    if depths.max(initial=0) > MAX_JSON_DEPTH:
        raise BadField(field, f"is nested more than {MAX_JSON_DEPTH} deep")


def _explain_mismatch(message: str) -> BadField:
    if match := LOCATED.fullmatch(message):
        where = "" if match["path"] == match["field"] else f" at {match['path']}"
        return BadField(match["field"], match["problem"] + where)
    if match := MISSING.fullmatch(message):
        return BadField(match[1], "is required")
    return BadField("body", message)


def _find_unrepresentable(data: bytes) -> str | None:
    """The first field that Python's lenient parser reads, but that strict JSON cannot hold."""
    with suppress(ValueError, AttributeError):  # not JSON at all, or not an object
        for field, value in json.loads(data.decode(errors="surrogateescape")).items():
            try:
                json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            except ValueError:
                return field.encode(errors="replace").decode()
    return None
