"""Llama 3.1 to 3.3: {"name": "f", "parameters": {...}}, as the whole turn or after a tag."""

from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_json_call

TAG = "<|python_tag|>"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(TAG)
    while True:
        yield from read_json_call(reader, calls)
        yield from reader.drop(";", ",")
        if not (yield from reader.peek("{")):
            return


FORMAT = ToolFormat(
    signature=("<|start_header_id|>", '"parameters"'),
    openers=(TAG,),
    first_openers=("{",),
    read=read,
)
