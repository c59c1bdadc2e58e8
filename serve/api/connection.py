"""Reading from and writing to one client, who may be slow or gone."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import cast

from aiohttp import HttpVersion11, web

from serve.api import limits
from serve.api.choice import Choice
from serve.api.errors import ApiError, BadField
from serve.api.generation import Generation
from serve.api.route import PromptReply, Reply

SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def read_body(request: web.Request) -> bytes:
    """Unlike `request.read`, this keeps no copy for the life of the request."""
    body = bytearray()
    try:
        async with asyncio.timeout(limits.CLIENT_TIMEOUT_S):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > limits.MAX_BODY_BYTES:
                    raise ApiError(413, f"the body exceeds {limits.MAX_BODY_BYTES} bytes")
        return bytes(body)
    except TimeoutError:
        raise ApiError(408, f"the body took over {limits.CLIENT_TIMEOUT_S:g} s to arrive") from None
    except web.RequestPayloadError:
        raise BadField("body", "does not match its encoding") from None


async def send(request: web.Request, response: web.StreamResponse) -> None:
    """Complete a response. Left to aiohttp, this would wait for ever for a client to read."""

    async def write() -> None:
        await _open(request, response)
        await response.write_eof()

    await _wait_for_client(request, write())


async def _open(request: web.Request, response: web.StreamResponse) -> None:
    if request.transport:
        # Writing pauses as soon as the socket refuses a byte, and resumes when none is left.
        request.transport.set_write_buffer_limits(0)
    if not request.content.is_eof():
        response.force_close()  # the rest of the body may never come
    await response.prepare(request)


async def _wait_for_client(request: web.Request, writing: Awaitable[None]) -> None:
    """Drop the connection if `writing` takes too long. That cancels the request's handler."""
    try:
        async with asyncio.timeout(limits.CLIENT_TIMEOUT_S):
            await writing
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


class EventStream:
    """Writes each step's news straight to the socket, so that no task wakes for a token.

    While the socket is full, news stays in the choices, and later goes out as one event for each.
    """

    __slots__ = (
        *("_catching_up", "_generation", "_is_chunked", "_protocol", "_reply", "_request"),
        *("_threads", "_transport"),
    )

    def __init__(
        self, request: web.Request, generation: Generation, reply: Reply, threads: Executor
    ) -> None:
        if request.transport is None:
            raise asyncio.CancelledError  # the client has left, and cancellation is on its way
        self._request, self._generation, self._reply = request, generation, reply
        self._transport, self._protocol = request.transport, request.protocol
        self._threads = threads
        self._is_chunked = request.version >= HttpVersion11
        self._catching_up: asyncio.Task[None] | None = None

    async def run(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=SSE_HEADERS)
        if not self._is_chunked:
            response.force_close()  # the only way left to mark the end
        await _wait_for_client(self._request, _open(self._request, response))
        is_paced = self._generation.job.stream_interval > 1
        self._generation.on_news = self._forward_at_intervals if is_paced else self._forward
        error = await self._generation.wait()
        if self._catching_up:
            await self._catching_up
        await self._write_prompts()
        self._write_backlog()
        self._write(self._reply.closing(self._generation.choices, error))
        return response

    def _forward_at_intervals(self, choice: Choice) -> None:
        """A choice's first and last tokens do not wait."""
        is_due = choice.num_untaken >= min(self._generation.job.stream_interval, choice.num_tokens)
        if is_due or choice.finish_reason:
            self._forward(choice)

    def _forward(self, choice: Choice) -> None:
        if not (self._protocol.writing_paused or choice.owes_prompt):
            self._write(self._reply.event(choice))
        elif not self._catching_up:
            self._catching_up = asyncio.create_task(self._catch_up())

    async def _catch_up(self) -> None:
        await _wait_for_client(self._request, self._request.writer.drain())
        await self._write_prompts()
        self._catching_up = None
        self._write_backlog()

    async def _write_prompts(self) -> None:
        """A prompt's logprobs are too many to render on the loop."""
        while owing := [c for c in self._generation.choices if c.has_news and c.owes_prompt]:
            for choice in owing:
                if self._transport.is_closing():
                    return
                opening = self._threads.submit(cast(PromptReply, self._reply).opening, choice)
                self._write(await asyncio.wrap_future(opening))
                choice.owes_prompt = False

    def _write_backlog(self) -> None:
        for choice in self._generation.choices:
            if choice.has_news and not self._transport.is_closing():
                self._write(self._reply.event(choice))

    def _write(self, events: bytes) -> None:
        if events and not self._transport.is_closing():
            chunk = b"%x\r\n%b\r\n" % (len(events), events) if self._is_chunked else events
            self._transport.write(chunk)
