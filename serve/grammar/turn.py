"""The grammar of an assistant's turn: reasoning, then an answer or tool calls."""

from serve.grammar.lark import PROSE, Lark
from serve.text.reasoning import Reasoning
from serve.text.tools.calls import Toolset

SPACE = r"/\s+/?"


def spell_turn(
    lark: Lark, answer: str | None, tools: Toolset | None, reasoning: Reasoning | None
) -> str:
    """`answer` is the expression that content must match, if any."""
    options = [] if tools and tools.is_required else [answer or PROSE]
    if tools:
        options += _spell_calls(lark, tools, allows_prose=not (answer or tools.is_required))
    reply = lark.either(options)
    return f"{_spell_reasoning(lark, reasoning)} {reply}" if reasoning else reply


def _spell_calls(lark: Lark, tools: Toolset, allows_prose: bool) -> list[str]:
    """Nothing follows the calls, so the parser cannot find one that the grammar has not seen."""
    format = tools.format
    schemas = {name: s if name in tools.enforced else None for name, s in tools.schemas.items()}
    options = []
    for opener, calls in format.spell(lark, schemas).items():
        if opener in format.first_openers:
            # Prose must give way to the opener, but an answer may begin with it too.
            start = lark.marker(opener, SPACE) if allows_prose else lark.text(opener)
            options.append(f"{start} {calls}")
        elif allows_prose:
            options.append(f"{lark.until(opener)} {calls}")
        elif opener == format.openers[0]:
            options.append(f"{lark.marker(opener)} {calls}")
    return options


def _spell_reasoning(lark: Lark, reasoning: Reasoning) -> str:
    opener = lark.either([lark.marker(reasoning.format.opener)])
    body = lark.until(reasoning.format.closer) + r" /\n{1,2}/?"
    return f"{opener}? {body}" if reasoning.is_open else f"({opener} {body})?"
