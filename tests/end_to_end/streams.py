"""Requests of a known duration, for a server with the faulty runner."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.end_to_end.faulty import STEP_S


def completion(seconds=0.0, **fields):
    return {"prompt": "a", "max_tokens": 1 + int(seconds / STEP_S), "ignore_eos": True, **fields}


def open_stream(server, seconds):
    """Starts a stream of that length. The future says how it ended."""
    response = server.request("/v1/completions", completion(seconds, stream=True))
    assert response.status == 200

    def read():
        with response, suppress(OSError, http.client.HTTPException):
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        return "error"
                    if event["choices"][0]["finish_reason"]:
                        return "whole"
        return "closed"

    return ThreadPoolExecutor(1).submit(read)
