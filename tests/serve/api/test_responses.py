import json

import openai
import pytest
from openai.types.responses import Response

from tests.serve.api.turns import CALLS, HERMES, SCHEMA, install, last_prompt

END = "<|im_end|>"
TOOLS = [
    {"type": "function", "name": "weather", "parameters": SCHEMA},
    {"type": "function", "name": "time", "description": "The time of day"},
]
REQUEST = {"model": "m", "input": "Hello"}
MADE = [("function_call", name + arguments, "completed") for name, arguments in CALLS]


@pytest.fixture
def client(server, folder):
    install(server, folder, tool_call_parser="hermes")
    with server.client() as client:
        yield client


def read_text(item):
    return item.name + item.arguments if item.type == "function_call" else item.content[0].text


def summarize(response):
    return [(item.type, read_text(item), item.status) for item in response.output], response.status


def add_up(events):
    """The text of each item, from the deltas alone."""
    texts = []
    for event in events:
        if event.type == "response.output_item.added":
            texts.append(getattr(event.item, "name", ""))
        elif event.type.endswith(".delta"):
            texts[event.output_index] += event.delta
    return texts


@pytest.mark.parametrize(
    ("text", "fields", "items", "status"),
    [
        ("Hi 東京", {}, [("message", "Hi 東京", "completed")], "completed"),
        ("", {}, [], "completed"),
        ("a b c", {"max_output_tokens": 2}, [("message", "a b", "incomplete")], "incomplete"),
        (
            f"<think>Hm, so</think>Well\n{HERMES}",
            {"tools": TOOLS, "reasoning": {"effort": "medium", "summary": "auto"}},
            [("reasoning", "Hm, so", "completed"), ("message", "Well", "completed"), *MADE],
            "completed",
        ),
        (HERMES, {"tools": TOOLS, "parallel_tool_calls": False}, MADE[:1], "completed"),
        (
            '<tool_call>{"name": "time", "arguments": {"a',
            {"tools": TOOLS},
            [("function_call", 'time{"a', "incomplete")],
            "completed",
        ),
    ],
    ids=["text", "empty", "length", "everything", "one call", "broken call"],
)
def test_a_stream_adds_up_to_the_whole_response(server, client, text, fields, items, status):
    server.say(text + END)
    whole = client.responses.create(**REQUEST, **fields)
    with client.responses.stream(**REQUEST, **fields) as stream:
        events = list(stream)
        streamed = stream.get_final_response() if status == "completed" else events[-1].response
    assert summarize(whole) == summarize(streamed) == (items, status)
    assert add_up(events) == [text for _, text, _ in items]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{status}"
    assert whole.usage.output_tokens_details == streamed.usage.output_tokens_details
    assert whole.usage.total_tokens == streamed.usage.total_tokens
    assert Response.model_validate(whole.to_dict()).id == whole.id


def test_an_output_and_its_results_go_back_into_the_prompt(server, client):
    server.say(f'<think>Hm</think>Well<tool_call>{{"name": "time"}}</tool_call>{END}')
    output = client.responses.create(**REQUEST, tools=TOOLS).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Noon"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "When?"}]}
    client.responses.create(model="m", instructions="Be kind", input=[question, *output, result])
    call = '{"name": "time", "arguments": {}}'
    texts = ["system\nBe kind", "user\nWhen?", f"assistant\nHmWell{call}", "tool\nNoon"]
    expected = "".join(f"<|im_start|>{text}{END}" for text in texts)
    assert last_prompt(server) == expected + "<|im_start|>assistant\n"


def test_settings_reach_the_template_and_the_engine(server, client):
    fields = {"temperature": 0.5, "top_p": 0.8, "top_k": 7, "seed": 3}
    options = {"tools": TOOLS, "reasoning": {"effort": "none"}, "max_output_tokens": 1}
    client.responses.create(**REQUEST, **options, store=False, extra_body=fields)
    assert {name: getattr(server.engine.submitted[0].sampling, name) for name in fields} == fields
    function = {"name": "weather", "parameters": SCHEMA}
    assert last_prompt(server).startswith(
        "[" + json.dumps({"type": "function", "function": function})
    )
    assert last_prompt(server).endswith("</think>\n\n")


def test_a_failure_ends_the_stream_with_an_error(server, client):
    server.runner.script = [*server.say("Hi"), None]
    with pytest.raises(openai.APIError):
        list(client.responses.create(**REQUEST, stream=True))
    last = server.fetch("/v1/responses", REQUEST | {"stream": True}).body.rpartition(b"data: ")[2]
    assert summarize(Response(**json.loads(last)["response"])) == (
        [("message", "Hi", "incomplete")],
        "failed",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_aborted_response_is_cancelled(server, stream):
    server.runner.may_run.clear()
    client = server.begin(path="/v1/responses", input="Hello", prompt=None, stream=stream)
    server.wait_until(lambda: server.scheduler.requests)
    server.fetch("/abort_request", {"abort_all": True})
    assert b'"status":"cancelled"' in server.finish(client).body


def test_a_response_says_that_it_was_not_stored(server):
    reply = server.fetch("/v1/responses", {"input": "Hi", "max_output_tokens": 1, "store": True})
    assert reply.json["store"] is False


def test_what_cannot_be_honoured_is_refused(server, client):
    for field, value in [
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("truncation", "auto"),
        ("include", ["message.output_text.logprobs"]),
        ("n", 2),
        ("text", {"format": {"type": "json_schema"}}),
        ("tool_choice", "required"),
        ("tools", [{"type": "web_search"}]),
        (
            "tools",
            [
                {
                    "type": "function",
                    "name": "f",
                    "strict": True,
                    "parameters": {"items": 1, "required": 1},
                }
            ],
        ),
        ("reasoning", {"effort": "great"}),
        ("max_output_tokens", 10**6),
        ("input", []),
        ("input", [{"role": "user"}]),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"type": "reasoning", "encrypted_content": "x"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("input", [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"}]),
    ]:
        answer = server.fetch("/v1/responses", REQUEST | {field: value})
        assert (answer.status, answer.json["error"]["param"]) == (400, field)
    assert server.fetch("/v1/responses/resp_1").json["error"]["code"] == 404
