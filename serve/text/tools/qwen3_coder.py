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
from functools import reduce
from typing import Any
from urllib.parse import unquote

import msgspec

from serve.grammar.lark import GrammarError, Lark
from serve.text.chat import Json
from serve.text.reader import Reader, Reading
from serve.text.tools.calls import Calls, ToolFormat, read_name
from serve.text.tools.spelling import Schemas

OPENER, CLOSER = "<tool_call>", "</tool_call>"
FUNCTION, PARAMETER = "<function=", "<parameter="
VALUE_ENDS = ("\n</parameter>", "</parameter>")
KEY = re.compile(r"[^>\n]*")
# The template writes these as Python does, and so does the model.
LITERALS = {"True": "true", "False": "false", "None": "null"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
DEFINITIONS = ("$defs", "definitions")
# What a grammar of separate parameters can enforce of an object's schema.
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS}
INNER_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')


def read(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.accept(OPENER)  # which the model sometimes forgets
    yield from reader.expect(FUNCTION)
    name = yield from read_name(reader)
    yield from reader.expect(">")
    calls.begin(name)
    calls.write("{")
    root, separator = calls.tools.schemas[name], ""
    while (yield from reader.expect(PARAMETER, "</function>")) == PARAMETER:
        key = yield from reader.read_while(KEY)
        yield from reader.expect(">")
        yield from reader.skip("\n")
        calls.write(f"{separator}{_quote(key)}: ")
        if name in calls.tools.enforced and not _is_bare(_get(root.get("properties"), key)):
            yield from reader.read_until(VALUE_ENDS[0], sink=calls.write)
        else:
            yield from _read_value(reader, calls, _find_schemas(root, key))
        yield from reader.drop("</parameter>")
        separator = ", "
    calls.write("}")
    calls.end()
    yield from reader.drop(CLOSER)


def _read_value(reader: Reader, calls: Calls, schemas: list[Json]) -> Reading[None]:
    types = _list_types(schemas)
    # A choice of words beside another type, as in "auto" or a number, does not make all text.
    if any(name not in ("string", "null") for name in types):
        types = _list_types([schema for schema in schemas if not _list_options(schema)])
    if "string" in types and "null" not in types:
        calls.write('"')
        yield from reader.read_until(*VALUE_ENDS, sink=lambda text: calls.write(_quote(text)[1:-1]))
        calls.write('"')
    else:
        text = yield from reader.read_until(*VALUE_ENDS)
        value = LITERALS.get(text.strip(), text.strip())
        is_string = value != "null" if "string" in types else not _is_json(value)
        is_option = any(text in _list_options(schema) for schema in schemas)
        calls.write(_quote(text) if is_string or is_option else value)


def spell(lark: Lark, schemas: Schemas) -> dict[str, str]:
    function = lark.either(
        " ".join([lark.text(f"{name}>\n"), _spell_parameters(lark, schema)])
        for name, schema in schemas.items()
    )
    call = function + " " + lark.text(f"\n{CLOSER}")
    separator, begin = lark.text(f"\n{OPENER}\n{FUNCTION}"), lark.text(f"\n{FUNCTION}")
    calls = f"{call} ({separator} {call})*"
    return {OPENER: f"{begin} {calls}", FUNCTION: calls}


def _spell_parameters(lark: Lark, schema: Json | None) -> str:
    """They come in the schema's order, up to the end of the function."""
    if schema is None:
        any_parameter = rf'"{PARAMETER}" /[^>\n]+>\n/ {lark.until("</parameter>")} "\n"'
        return f'({any_parameter})* "</function>"'
    properties, required = schema.get("properties", {}), schema.get("required", [])
    _check_schema(schema, properties, required)
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    others = dict.fromkeys(required, schema.get("additionalProperties", {}))
    parameters = []
    for key, own in (properties | {k: v for k, v in others.items() if k not in properties}).items():
        if not KEY.fullmatch(key):
            raise GrammarError(f"this model's calls cannot have the parameter {key!r}")
        value = _spell_value(lark, own, definitions, key in properties and _is_bare(own))
        parameter = " ".join([lark.text(f"{PARAMETER}{key}>\n"), value, lark.text("\n")])
        parameters.append(parameter if key in others else f"({parameter})?")
    return " ".join([*parameters, '"</function>"'])


def _check_schema(schema: Json, properties: Any, required: Any) -> None:
    if unknown := schema.keys() - OBJECT_KEYWORDS - ANNOTATIONS:
        raise GrammarError(f"{min(unknown)} cannot be enforced on this model's parameters")
    if INNER_REFERENCE.search(json.dumps(schema)):
        raise GrammarError("for this model, a $ref must point into $defs or definitions")
    has_names = isinstance(required, list) and all(isinstance(key, str) for key in required)
    if not (has_names and isinstance(properties, dict)):
        raise GrammarError("properties must be an object, and required a list of names")


def _spell_value(lark: Lark, schema: Any, definitions: Json, is_bare: bool) -> str:
    if not is_bare:
        used = definitions if '"$ref"' in json.dumps(schema) else {}
        return lark.json({"allOf": [schema], **used}) + " " + lark.text(VALUE_ENDS[0])
    if "enum" in schema:
        return lark.either(lark.text(option + VALUE_ENDS[0]) for option in schema["enum"])
    return lark.until("</parameter>")


def _is_bare(schema: Any) -> bool:
    """Whether bare text can be held to this schema. Any other value is written as JSON."""
    if options := _get(schema, "enum"):
        is_plain = schema.keys() - ANNOTATIONS == {"type", "enum"} and schema["type"] == "string"
        are_words = isinstance(options, list) and all(isinstance(o, str) for o in options)
        return is_plain and are_words and not any("<" in option for option in options)
    return "string" in _list_types(_expand([schema], {})) and _has_only_types(schema)


def _has_only_types(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    keywords, options = schema.keys() - ANNOTATIONS, schema.get("anyOf")
    if keywords == {"anyOf"} and isinstance(options, list):
        return all(map(_has_only_types, options))
    return keywords == {"type"} and all(t in ("string", "null") for t in _list_types([schema]))


def _find_schemas(root: Json, key: str) -> list[Json]:
    """All that may describe this parameter."""
    objects = _expand([root], root)
    named = [own for o in objects if (own := _get(o.get("properties"), key)) is not None]
    return _expand(named or [o.get("additionalProperties") for o in objects], root)


def _expand(schemas: list[Any], root: Json) -> list[Json]:
    """These schemas, with those that they combine or refer to. References may form a cycle."""
    found: dict[int, Json] = {}
    pending = schemas.copy()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [s for key in ("anyOf", "oneOf", "allOf") for s in _list(schema.get(key))]
            if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#"):
                steps = unquote(pointer).split("/")[1:]
                keys = (step.replace("~1", "/").replace("~0", "~") for step in steps)
                pending.append(reduce(_get, keys, root))
    return [*found.values()]


def _list_types(schemas: list[Json]) -> list[Any]:
    return [name for schema in schemas for name in _list(schema.get("type"))]


def _list_options(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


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
    spell=spell,
)
