"""Llama 3.1 to 3.3: {"name": "f", "parameters": {...}}, as the whole turn or after a tag."""

from serve.grammar.lark import Lark
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_json_call
from serve.text.tools.spelling import Schemas, spell_json_call

TAG = "<|python_tag|>"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(TAG)
    while True:
        yield from read_json_call(reader, calls)
        yield from reader.drop(";", ",")
        if not (yield from reader.peek("{")):
            return


def spell(lark: Lark, schemas: Schemas) -> dict[str, str]:
    call = spell_json_call(lark, schemas, "parameters")
    calls = f'{call} ("; {{" {call})*'
    return {TAG: f'"{{" {calls}', "{": calls}


FORMAT = ToolFormat(
    signature=("<|start_header_id|>", '"parameters"'),
    openers=(TAG,),
    first_openers=("{",),
    read=read,
    spell=spell,
)
