"""From a line to the job and the reply that its route would make of it over HTTP."""

import logging
from typing import NamedTuple

from serve.api.dialects import GENERATING_ROUTES
from serve.api.errors import ApiError, BadField
from serve.api.job import Job
from serve.api.limits import MAX_BODY_BYTES
from serve.api.parsing import parse
from serve.api.route import Reply, translate_body
from serve.api.served import ServedModel
from serve.batch.requests import BadLine, Envelope, Line
from serve.batch.results import Result

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    number: int
    custom_id: str
    job: Job
    reply: Reply


def translate(line: Line, model: ServedModel) -> Work | Result | None:
    """A bad line has its result at once. None leaves the line for the next run."""
    number, content = line
    if isinstance(content, BadLine):
        return Result(number, None, content)
    try:
        return Work(number, content.custom_id, *_translate_envelope(content, model))
    except ApiError as error:
        return settle_error(number, content.custom_id, error)
    except Exception:  # or else no run would ever get past this line
        logger.exception("Line %d could not be translated", number)
        problem = BadLine("server_error", "the server failed to handle the request")
        return Result(number, content.custom_id, problem)


def settle_error(number: int, custom_id: str, error: ApiError) -> Result | None:
    """The line's own fault is its result. The server's may pass, so it is left for the next run."""
    if error.status < 500:
        return Result(number, custom_id, BadLine("invalid_request", error.message, error.field))
    logger.warning("Line %d is left without a result: %s", number, error.message)
    return None


def _translate_envelope(envelope: Envelope, model: ServedModel) -> tuple[Job, Reply]:
    if envelope.method != "POST":
        raise BadField("method", "must be POST")
    if not isinstance(envelope.url, str) or envelope.url not in GENERATING_ROUTES:
        raise BadField("url", f"must be one of {', '.join(GENERATING_ROUTES)}")
    if not envelope.body:
        raise BadField("body", "is required")
    if len(envelope.body) > MAX_BODY_BYTES:
        raise BadField("body", f"exceeds {MAX_BODY_BYTES} bytes")
    job, reply = translate_body(parse(bytes(envelope.body), GENERATING_ROUTES[envelope.url]), model)
    if reply.is_streamed:
        raise BadField("stream", "is not possible in a batch")
    return job, reply
