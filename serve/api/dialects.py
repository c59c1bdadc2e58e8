"""The routes that generate, by the body that each takes."""

from serve.api.anthropic.body import CountBody, MessagesBody
from serve.api.chat import ChatBody
from serve.api.completions import CompletionBody
from serve.api.responses.body import ResponsesBody
from serve.api.route import Body

GENERATING_ROUTES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
}
