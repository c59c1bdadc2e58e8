"""Llama 3.1 to 3.3: {"name": "f", "parameters": {...}}, as the whole turn or after a tag."""

import json

from serve.grammar.lark import Lark
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_json_call
from serve.text.tools.spelling import Schemas, spell_json_call

TAG = "<|python_tag|>"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    if not (yield from reader.accept(TAG)) and calls.tools.has_answer:
        # An answer can look like a call. It is one only from where the grammar takes it for one.
        names = [json.dumps(name, ensure_ascii=False) for name in calls.tools.schemas]
        for words in (["{"], ['"name"'], [":"], names, [","], ['"parameters"']):
            yield from reader.expect(*words)
        reader.unread = reader.release() + reader.unread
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
