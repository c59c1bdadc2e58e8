"""Mistral, in two generations:

[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}, for each call and with or without the id
"""

import secrets

from serve.grammar.lark import Lark
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_arguments, read_json_call, read_name
from serve.text.tools.spelling import Schemas, spell_json_call, spell_named_call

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


def spell(lark: Lark, schemas: Schemas) -> dict[str, str]:
    """The model chooses its generation."""
    any_id = f"/[a-zA-Z0-9]{{{ID_LENGTH}}}/"
    entry = spell_json_call(lark, schemas)
    listed = f'" "? "[{{" {entry} (", {{" {entry})* "]"'
    call = spell_named_call(
        lark, schemas, "", f"({lark.text(CALL_ID)} {any_id})? {lark.text(ARGS)}"
    )
    return {OPENER: lark.either([listed, f"{call} ({lark.text(OPENER)} {call})*"])}


FORMAT = ToolFormat(
    signature=(OPENER,),
    openers=(OPENER,),
    markers=(CALL_ID, ARGS),
    read=read,
    spell=spell,
    make_id=lambda: secrets.token_hex(ID_LENGTH)[:ID_LENGTH],
)
