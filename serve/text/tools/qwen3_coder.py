"""Qwen3-Coder, whose values are bare text. Only the tool's schema tells 3 from "3".

<tool_call>
<function=f>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
import re
from typing import Any

import msgspec

from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_name

OPENER, CLOSER = "<tool_call>", "</tool_call>"
FUNCTION, PARAMETER = "<function=", "<parameter="
VALUE_ENDS = ("\n</parameter>", "</parameter>")
KEY = re.compile(r"[^>\n]*")
# The template writes these as Python does, and so does the model.
LITERALS = {"True": "true", "False": "false", "None": "null"}


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(OPENER)  # which the model sometimes forgets
    yield from reader.expect(FUNCTION)
    name = yield from read_name(reader)
    yield from reader.expect(">")
    calls.begin(name)
    calls.write("{")
    properties, separator = _get(calls.tools.schemas[name], "properties"), ""
    while (yield from reader.expect(PARAMETER, "</function>")) == PARAMETER:
        key = yield from reader.read_while(KEY)
        yield from reader.expect(">")
        yield from reader.skip("\n")
        calls.write(f"{separator}{_quote(key)}: ")
        yield from _read_value(reader, calls, _list_types(_get(properties, key)))
        separator = ", "
    calls.write("}")
    calls.end()
    yield from reader.drop(CLOSER)


def _read_value(reader: Reader, calls: Calls, types: list[Any]) -> Reading[None]:
    if "string" in types and "null" not in types:
        calls.write('"')
        yield from reader.read_until(*VALUE_ENDS, sink=lambda text: calls.write(_quote(text)[1:-1]))
        calls.write('"')
    else:
        text = yield from reader.read_until(*VALUE_ENDS)
        value = LITERALS.get(text.strip(), text.strip())
        is_string = value != "null" if "string" in types else not _is_json(value)
        calls.write(_quote(text) if is_string else value)
    yield from reader.drop("</parameter>")


def _list_types(schema: Any) -> list[Any]:
    named = _get(schema, "type")
    types = [*named] if isinstance(named, list) else [named]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(options := _get(schema, keyword), list):
            types += [name for option in options for name in _list_types(option)]
    return types


def _get(schema: Any, key: str) -> Any:
    """A schema is the client's, and may hold anything."""
    return schema.get(key) if isinstance(schema, dict) else None


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


FORMAT = ToolFormat(
    signature=(OPENER, FUNCTION, PARAMETER),
    openers=(OPENER, FUNCTION),
    markers=(CLOSER,),
    read=read,
)
