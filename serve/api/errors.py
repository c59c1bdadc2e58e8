"""What a client is told when its request fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from serve.grammar.lark import GrammarError
from serve.request import Unavailable


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field = status, message, field

    def to_json(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.title().replace(" ", "").removesuffix("Error")
        return {
            "object": "error",
            "message": self.message,
            "type": f"{kind}Error",
            "param": self.field,
            "code": self.status,
        }


class BadField(ApiError):
    field: str

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(400, f"{field}: {problem}", field)
        self.problem = problem

    def rename(self, names: Mapping[str, str]) -> "BadField":
        """The same error for a route that has other names for some fields."""
        return BadField(names.get(self.field, self.field), self.problem)


class SchemaViolation(BadField):
    """A field is missing or unknown, or its type or range is not the declared one."""


@contextmanager
def explain_grammar_errors(field: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise BadField(field, str(error)) from None
    except Unavailable as error:
        raise ApiError(503, str(error)) from None


def refuse(record: object, *names: str, neutral: Mapping[str, list[Any]] | None = None) -> None:
    """These fields are declared only so that none is silently ignored.

    They may be null, false, 0 or empty, or have one of their `neutral` values.
    """
    for name in names:
        if (value := getattr(record, name)) and value not in (neutral or {}).get(name, ()):
            raise BadField(name, "is not supported")
