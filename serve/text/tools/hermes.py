"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": "f", "arguments": {...}}</tool_call>"""

from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_json_call

OPENER, CLOSER = "<tool_call>", "</tool_call>"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.expect(OPENER)
    yield from read_json_call(reader, calls)
    yield from reader.drop(CLOSER)


FORMAT = ToolFormat(
    signature=(OPENER, '"arguments'), openers=(OPENER,), markers=(CLOSER,), read=read
)
