"""JSON responses, and errors in the format that each route's clients expect."""

from collections.abc import Callable

from aiohttp import web
from msgspec.json import encode

from serve.api import generate_reply
from serve.api.anthropic import reply as anthropic_reply
from serve.api.errors import ApiError
from serve.api.responses import reply as responses_reply

ERROR_FORMATS: dict[str, Callable[[ApiError], object]] = {  # by the start of the path
    "/generate": generate_reply.render_error,
    "/v1/messages": anthropic_reply.render_error,
    "/v1/responses": responses_reply.render_error,
    "": ApiError.to_json,
}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def json_response(data: object, status: int = 200) -> web.Response:
    headers = ERROR_HEADERS.get(status)
    return web.Response(
        body=encode(data), status=status, headers=headers, content_type="application/json"
    )


def error_response(path: str, error: ApiError) -> web.Response:
    render = next(render for start, render in ERROR_FORMATS.items() if path.startswith(start))
    return json_response(render(error), error.status)
