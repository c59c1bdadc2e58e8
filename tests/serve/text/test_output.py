import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve.text.output import OutputParser, Syntax
from serve.text.reasoning import REASONING_FORMATS, Reasoning
from serve.text.tools.calls import Toolset
from serve.text.tools.deepseek_v3 import CALLS_BEGIN
from serve.text.tools.formats import detect_tool_format, load_tool_format
from tests.serve.api.turns import SCHEMA, TURNS


def make_parser(format, schema=SCHEMA):
    tools = Toolset(load_tool_format(format.split()[0]), {"weather": schema, "time": {}})
    return OutputParser(Syntax(Reasoning(REASONING_FORMATS["qwen3"], is_open=False), tools))


def split(format, pieces, schema=SCHEMA):
    parser = make_parser(format, schema)
    for piece in pieces:
        parser.feed(piece)
    parser.finish()
    return [(part.kind, part.text) for part in parser.take()]


@pytest.mark.parametrize("turn", TURNS)
def test_a_turn_cut_off_anywhere_loses_no_text(turn):
    text = TURNS[turn]
    for end in range(1, len(text)):
        parts = split(turn, [text[:end]])
        if not any(kind == "call" for kind, _ in parts):
            assert parts == [("content", text[:end])]
        for word in ("weather", "Troms", "<b>", "東京", "days", "[1,", "time"):
            assert (word in text[:end]) == (word in "".join(text for _, text in parts))


@pytest.mark.parametrize("turn", TURNS)
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    start=st.integers(0, 250), length=st.integers(0, 9), patch=st.text('{}[]"\\<>, \na', max_size=3)
)
def test_a_damaged_turn_has_the_same_parts_however_it_arrives(turn, start, length, patch):
    text = f"<think>A</think> B {TURNS[turn]} C"
    text = text[:start] + patch + text[start + length :]
    parts = split(turn, [text])
    assert split(turn, text) == parts
    for word in ("Troms", "東京", " C"):
        assert (word in text) == (word in "".join(text for _, text in parts))


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "time"}', '{"a": 1}'),
        ('{"type": "function", "name": "time", "parameters": {"a": 1}}', '{"a": 1}'),
        ('{"name": "time", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
        ('{"name": "time"}', "{}"),
    ],
)
def test_variants_of_a_call_in_json(call, arguments):
    expected = [("call", "time"), ("arguments", arguments)]
    assert split("llama3", call) == split("hermes", f"<tool_call>{call}</tool_call>") == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "parameters": {}}',
        '{"name": "time", "description": "The time of day"}',
        'For example: {"name": "time", "parameters": {}}',
    ],
)
def test_an_answer_in_json_is_no_call(text):
    assert split("llama3", text) == [("content", text)]


def test_a_broken_call_does_not_swallow_the_next():
    text = '<tool_call>{"name": "time", "arguments": {"a": 1 <tool_call>{"name": "time"}'
    call = ("call", "time")
    assert split("hermes", text) == [call, ("arguments", '{"a": 1 '), call, ("arguments", "{}")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 3\n", " 3\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "3", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"type": ["string", "null"]}, "None", None),
        ({"$ref": "#/$defs/a"}, '{"b": 1}', {"b": 1}),
        (7, "[" * 10000, "[" * 10000),
    ],
    ids=range(9),
)
def test_a_bare_value_gets_its_type_from_the_schema(schema, text, value):
    call = f"<function=weather>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    _, (_, arguments) = split("qwen3_coder", call, {"properties": {"a": schema}})
    assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/a~1b"}}}, "1"),
        ({"properties": {"a": {"allOf": [{"$ref": "#/$defs/loop"}]}}}, "1"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}}}, "1"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "integer"}]}}}, 1),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "1"),
        ({"properties": {"a": {"enum": [1, "2"]}}}, 1),
        ({"properties": {"a": {"enum": [1, "auto"], "type": ["integer", "string"]}}}, 1),
        ({"properties": {"a": {"const": "1"}}}, "1"),
        ({"properties": {"a": {"$ref": 7, "enum": 7, "anyOf": 7}}}, 1),
        ({"properties": {"a": {}}, "additionalProperties": {"type": "string"}}, 1),
        ({"additionalProperties": {"type": "string"}}, "1"),
        ({"$ref": "#/$defs/whole"}, "1"),
    ],
)
def test_a_type_is_found_wherever_the_schema_has_it(schema, value):
    definitions = {
        "a/b": {"type": "string"},
        "word": {"type": "string", "enum": ["auto"]},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "string"}]},
        "whole": {"properties": {"a": {"type": "string"}}},
    }
    call = "<function=weather><parameter=a>1</parameter></function>"
    _, (_, arguments) = split("qwen3_coder", call, schema | {"$defs": definitions})
    assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("filler", [" ", "a", "<", "\\", "{"])
def test_no_text_waits_to_be_scanned_again(turn, filler):
    text = f"<think>A</think> B {TURNS[turn]}"
    for end in range(0, len(text), 3):
        parser = make_parser(turn)
        for piece in (text[:end], filler * 100, filler * 100):
            parser.feed(piece)
        assert len(parser._reader.unread) < 30


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ('<tool_call>{\\"name\\": NAME, \\"arguments\\": ARGUMENTS}', "qwen"),
        ('<tool_call><function=NAME><parameter=KEY> call["arguments"]', "qwen3_coder"),
        ('<|start_header_id|> "parameters": ', "llama3"),
        ("[TOOL_CALLS]", "mistral"),
        (CALLS_BEGIN, "deepseekv3"),
        ("<|start_header_id|>", None),
        ("<tool_call>NAME<arg_key>", None),
    ],
)
def test_the_template_tells_the_format(template, name):
    assert detect_tool_format(template) == name
