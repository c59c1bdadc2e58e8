"""What the formats' grammars have in common."""

import json
from collections.abc import Mapping

from serve.grammar.lark import Lark
from serve.text.chat import Json

# The tools that may be called, each with the schema that its arguments must fit, if any.
Schemas = Mapping[str, Json | None]


def spell_arguments(lark: Lark, schema: Json | None) -> str:
    return lark.json((schema or {}) | {"type": "object"})


def spell_named_call(lark: Lark, schemas: Schemas, before: str, between: str) -> str:
    """A tool's name and its arguments. `before` and `between` are expressions."""
    return lark.either(
        f"{before} {lark.text(name)} {between} {spell_arguments(lark, schema)}"
        for name, schema in schemas.items()
    )


def spell_json_call(lark: Lark, schemas: Schemas, key: str = "arguments") -> str:
    """What follows the opening brace of {"name": "f", "arguments": {...}}.

    The lexer never goes back. So that an answer may begin alike, the pieces are JSON's own up to
    `key`, where the call wins. While both go on, the answer's white space takes the spaces.
    """
    quoted = {json.dumps(name, ensure_ascii=False): schema for name, schema in schemas.items()}
    name, decision = lark.text('"name"'), lark.marker(f'"{key}"')
    call = spell_named_call(lark, quoted, "", f'"," " "? {decision} ": "')
    return f'{name} ":" " "? {call} "}}"'
