"""Structural tags, in xgrammar's two forms: `structures` with `triggers`, or a `format`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from serve.api.limits import MAX_REGEX_CHARS
from serve.grammar.lark import PROSE, GrammarError, Lark
from serve.text.chat import Json

MAX_TRIGGERS = 64
Marker = Annotated[str, Meta(min_length=1)]
Markers = Annotated[list[Marker], Meta(min_length=1, max_length=MAX_TRIGGERS)]
NoExclusions = Annotated[list[str], Meta(max_length=0)] | None


class Form(Struct, tag_field="type", forbid_unknown_fields=True):
    def spell(self, lark: Lark, is_last: bool) -> str:
        """`is_last` tells that nothing follows in the output."""
        raise NotImplementedError


class Constant(Form, tag="const_string"):
    value: str

    def spell(self, lark: Lark, is_last: bool) -> str:
        return lark.text(self.value)


class Schema(Form, tag="json_schema"):
    json_schema: Json | bool
    style: Literal["json"] = "json"

    def spell(self, lark: Lark, is_last: bool) -> str:
        return lark.json(self.json_schema)


class Regex(Form, tag="regex"):
    pattern: Annotated[str, Meta(max_length=MAX_REGEX_CHARS)]

    def spell(self, lark: Lark, is_last: bool) -> str:
        return lark.regex(self.pattern)


class AnyText(Form, tag="any_text"):
    excludes: NoExclusions = None

    def spell(self, lark: Lark, is_last: bool) -> str:
        return _spell_open_end(is_last)


class Chain(Form, tag="sequence"):
    elements: "Formats"

    def spell(self, lark: Lark, is_last: bool) -> str:
        *others, last = self.elements
        return " ".join([*(each.spell(lark, False) for each in others), last.spell(lark, is_last)])


class Alternatives(Form, tag="or"):
    elements: "Formats"

    def spell(self, lark: Lark, is_last: bool) -> str:
        return lark.either([each.spell(lark, is_last) for each in self.elements])


class Tag(Form, tag="tag"):
    begin: str
    content: "Format"
    end: str | Markers

    def spell(self, lark: Lark, is_last: bool, trigger: str = "") -> str:
        """What follows the `trigger`, which starts `begin`."""
        begin = lark.text(self.begin.removeprefix(trigger))
        ends = [self.end] if isinstance(self.end, str) else self.end
        if isinstance(self.content, AnyText) and all(ends):
            return f"{begin} {lark.either(map(lark.until, ends))}"
        return f"{begin} {self.content.spell(lark, False)} {lark.either(map(lark.text, ends))}"


class Tags(Form):
    tags: Annotated[list[Tag], Meta(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False

    def _spell_any(self, lark: Lark) -> str:
        return lark.either([tag.spell(lark, False) for tag in self.tags])


class SeparatedTags(Tags, tag="tags_with_separator", kw_only=True):
    separator: str

    def spell(self, lark: Lark, is_last: bool) -> str:
        tag = self._spell_any(lark)
        tags = tag if self.stop_after_first else f"{tag} ({lark.text(self.separator)} {tag})*"
        return tags if self.at_least_one else f"({tags})?"


class TriggeredTags(Tags, tag="triggered_tags", kw_only=True):
    """Free text, in which a trigger must go on as one of the tags that begin with it."""

    triggers: Markers
    excludes: NoExclusions = None

    def spell(self, lark: Lark, is_last: bool) -> str:
        triggered = lark.either([self._spell_triggered(lark, tag) for tag in self.tags])
        first = self._spell_any(lark) if self.at_least_one else ""
        if self.stop_after_first:
            return first or lark.either([triggered, _spell_open_end(is_last)])
        return f"{first} {triggered}* {_spell_open_end(is_last)}"

    def _spell_triggered(self, lark: Lark, tag: Tag) -> str:
        trigger = min(filter(tag.begin.startswith, self.triggers), key=len, default=None)
        if trigger is None:
            raise GrammarError("each tag must begin with one of the triggers")
        return f"{lark.until(trigger)} {tag.spell(lark, False, trigger)}"


Format = (
    Constant | Schema | Regex | AnyText | Chain | Alternatives | Tag | SeparatedTags | TriggeredTags
)
Formats = Annotated[list[Format], Meta(min_length=1)]


class JsonTag(Struct):
    begin: str
    schema: Json
    end: str


class StructuralTag(Struct, kw_only=True):
    structures: list[JsonTag] | None = None
    triggers: Markers | None = None
    format: Format | None = None

    def spell(self, lark: Lark) -> str:
        if self.format and not (self.structures or self.triggers):
            return self.format.spell(lark, is_last=True)
        if self.format or not (self.structures and self.triggers):
            raise GrammarError("needs either a format, or structures and triggers")
        tags = [Tag(each.begin, Schema(each.schema), each.end) for each in self.structures]
        return TriggeredTags(tags, triggers=self.triggers).spell(lark, is_last=True)


def _spell_open_end(is_last: bool) -> str:
    """The lexer would never leave free text for what comes after it."""
    if not is_last:
        raise GrammarError("free text must end the output, or be the whole content of a tag")
    return PROSE
