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
    """What follows the opening brace of {"name": "f", "arguments": {...}}."""
    escaped = {json.dumps(name, ensure_ascii=False)[1:-1]: s for name, s in schemas.items()}
    call = spell_named_call(lark, escaped, lark.text('"name": "'), lark.text(f'", "{key}": '))
    return f'{call} "}}"'
