"""Server-sent events."""

from msgspec.json import encode

DONE = b"data: [DONE]\n\n"


def data_event(data: object) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))
