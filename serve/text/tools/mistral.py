"""Mistral, in two generations:

[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}, for each call and with or without the id
"""

import secrets

from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_arguments, read_json_call, read_name

OPENER, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ID_LENGTH = 9  # the templates refuse any other


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.expect(OPENER)
    if (yield from reader.accept("[")):
        yield from read_json_call(reader, calls)
        while (yield from reader.drop(",", "]")) == ",":
            yield from read_json_call(reader, calls)
        return
    name = yield from read_name(reader)
    if (yield from reader.accept(CALL_ID)):
        yield from read_name(reader)
    yield from reader.accept(ARGS)
    yield from read_arguments(reader, calls, name)


FORMAT = ToolFormat(
    signature=(OPENER,),
    openers=(OPENER,),
    markers=(CALL_ID, ARGS),
    read=read,
    make_id=lambda: secrets.token_hex(ID_LENGTH)[:ID_LENGTH],
)
