"""The routes that act on the engine: /abort_request and /flush_cache."""

import asyncio
import time
from contextlib import suppress

from aiohttp import web
from msgspec import Struct

from serve.api.access import Access
from serve.api.connection import read_body
from serve.api.errors import ApiError, BadField
from serve.api.parsing import parse
from serve.engine import Engine
from serve.request import Finish

ABORTED = Finish("abort")
MAX_ABORT_BODY_BYTES = 2**16
MAX_FLUSH_WAIT_S = 3600.0
FLUSH_POLL_S = 0.01


class AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


async def abort_request(request: web.Request, engine: Engine, access: Access) -> web.Response:
    if len(data := await read_body(request)) > MAX_ABORT_BODY_BYTES:
        raise ApiError(413, f"the body exceeds {MAX_ABORT_BODY_BYTES} bytes")
    body = parse(data, AbortBody)
    if body.abort_all:
        access.check_admin(request.headers)
        engine.fail_all(ABORTED)
    elif body.rid:
        engine.end_named(body.rid, ABORTED)
    else:
        raise BadField("rid", "is required, unless abort_all is true")
    return web.Response()


async def flush_cache(request: web.Request, engine: Engine, access: Access) -> web.Response:
    """The steps of requests that have ended are always waited for: no client can see them."""
    access.check_admin(request.headers)
    deadline = time.monotonic() + _read_timeout_s(request.query.get("timeout", "0"))
    while not engine.scheduler.pool.flush():
        if engine.is_busy and time.monotonic() >= deadline:
            return web.Response(status=400, text="Cache not flushed: requests are running.\n")
        await asyncio.sleep(FLUSH_POLL_S)
    return web.Response(text="Cache flushed.\n")


def _read_timeout_s(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (timeout_s := float(text)) <= MAX_FLUSH_WAIT_S:
            return timeout_s
    raise BadField("timeout", f"must be from 0 to {MAX_FLUSH_WAIT_S:g} seconds")
