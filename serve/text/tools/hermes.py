"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

from serve.grammar.lark import Lark
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_json_call
from serve.text.tools.spelling import Schemas, spell_json_call

OPENER, CLOSER = "<tool_call>", "</tool_call>"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.expect(OPENER)
    yield from read_json_call(reader, calls)
    yield from reader.drop(CLOSER)


def spell(lark: Lark, schemas: Schemas) -> dict[str, str]:
    call = " ".join([lark.text("\n{"), spell_json_call(lark, schemas), lark.text(f"\n{CLOSER}")])
    separator = lark.text(f"\n{OPENER}")
    return {OPENER: f"{call} ({separator} {call})*"}


FORMAT = ToolFormat(
    signature=(OPENER, '"arguments'), openers=(OPENER,), markers=(CLOSER,), read=read, spell=spell
)
