"""DeepSeek-V3 and R1. Between CALLS_BEGIN and CALLS_END, each call has one of two forms:

CALL_BEGIN function SEPARATOR f ```json {...} ``` CALL_END
CALL_BEGIN f SEPARATOR {...} CALL_END, from V3.1 on
"""

import json

from serve.grammar.lark import Lark
from serve.text.chat import Json, reads_tools
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_arguments, read_name
from serve.text.tools.spelling import Schemas, spell_named_call

CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
FENCE = "```"


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(CALLS_BEGIN)
    while True:
        yield from reader.expect(CALL_BEGIN)
        name = yield from read_name(reader)
        yield from reader.expect(SEPARATOR)
        if name == "function" and not (yield from reader.peek("{")):
            name = yield from read_name(reader)
            yield from reader.expect(f"{FENCE}json")
        yield from read_arguments(reader, calls, name)
        yield from reader.drop(FENCE)
        yield from reader.drop(CALL_END)
        if not (yield from reader.peek(CALL_BEGIN)):
            break
    yield from reader.drop(CALLS_END)


def spell(lark: Lark, schemas: Schemas) -> dict[str, str]:
    """The model chooses its form."""
    before, between = lark.text(f"function{SEPARATOR}"), lark.text(f"\n{FENCE}json\n")
    fenced = spell_named_call(lark, schemas, before, between) + " " + lark.text(f"\n{FENCE}")
    bare = spell_named_call(lark, schemas, "", lark.text(SEPARATOR))
    call, begin = f"{lark.either([fenced, bare])} {lark.text(CALL_END)}", lark.text(CALL_BEGIN)
    calls = rf'{call} ("\n"? {begin} {call})* {lark.text(CALLS_END)}'
    return {CALLS_BEGIN: f"{begin} {calls}", CALL_BEGIN: calls}


def adapt(template: str, messages: list[Json], tools: list[Json]) -> list[Json]:
    """DeepSeek's templates leave the tools out, and drop or refuse earlier calls."""
    is_fenced = FENCE in template
    messages = [_inline_calls(m, is_fenced) if "tool_calls" in m else m for m in messages]
    if not tools or reads_tools(template):
        return messages
    system = ""
    if messages[0]["role"] == "system":
        system, messages = messages[0]["content"] + "\n\n", messages[1:]
    return [{"role": "system", "content": system + _describe(tools, is_fenced)}, *messages]


def _inline_calls(message: Json, is_fenced: bool) -> Json:
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    return {"role": message["role"], "content": message["content"] + _write(calls, is_fenced)}


def _describe(tools: list[Json], is_fenced: bool) -> str:
    lines = [
        "These tools are at your disposal:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To use one, write the following, with its name and a JSON object of its arguments:",
        _write([("NAME", "ARGUMENTS")], is_fenced),
    ]
    return "\n".join(lines)


def _write(calls: list[tuple[str, str]], is_fenced: bool) -> str:
    form = f"function{SEPARATOR}%s\n{FENCE}json\n%s\n{FENCE}" if is_fenced else f"%s{SEPARATOR}%s"
    spelled = [CALL_BEGIN + form % call + CALL_END for call in calls]
    return CALLS_BEGIN + ("\n" if is_fenced else "").join(spelled) + CALLS_END


FORMAT = ToolFormat(
    signature=(CALLS_BEGIN,),
    openers=(CALLS_BEGIN, CALL_BEGIN),
    markers=(CALLS_END, CALL_END, SEPARATOR),
    read=read,
    spell=spell,
    adapt=adapt,
)
