import json

import anthropic
import pytest

from tests.serve.api.turns import CALLS, HERMES, SCHEMA, install, last_prompt

END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "input_schema": SCHEMA}, {"name": "time", "input_schema": {}}]
USES = [("tool_use", name, json.loads(arguments)) for name, arguments in CALLS]


@pytest.fixture
def client(server, folder):
    install(server, folder, tool_call_parser="hermes")
    url = f"http://127.0.0.1:{server.address[1]}"
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def request(**fields):
    return {"model": "m", "max_tokens": 200, "messages": HELLO} | fields


def summarize(message):
    blocks = [
        (b.type, b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type))
        for b in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("Hi 東京", {"thinking": {"type": "disabled"}}, ([("text", "Hi 東京")], "end_turn", None)),
        ("", {}, ([], "end_turn", None)),
        ("a b c", {"max_tokens": 2}, ([("text", "a b")], "max_tokens", None)),
        ("a b c", {"stop_sequences": [" c"]}, ([("text", "a b")], "stop_sequence", " c")),
        (
            f"<think>Hm, so</think>Well\n{HERMES}Done",
            {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}},
            ([("thinking", "Hm, so"), ("text", "Well"), *USES, ("text", "Done")], "tool_use", None),
        ),
        (
            HERMES,
            {"tools": TOOLS, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            (USES[:1], "tool_use", None),
        ),
        (
            '<tool_call>\n{"name": "f", "arguments": {1\n</tool_call>',
            {
                "tools": [{"name": "f", "input_schema": {"const": {}}}],
                "tool_choice": {"type": "any"},
            },
            ([("tool_use", "f", {})], "tool_use", None),
        ),
        (
            "<think>a b c d",
            {"thinking": {"type": "enabled", "budget_tokens": 3}, "stop_sequences": ["bb"]},
            ([("thinking", "a b"), ("text", " d")], "end_turn", None),
        ),
        (
            "<think>a b c</think>d e",
            {"thinking": {"type": "enabled", "budget_tokens": 5}},
            ([("thinking", "a b c"), ("text", "d e")], "end_turn", None),
        ),
    ],
    ids=["text", "empty", "length", "stop", "all", "one call", "any", "over budget", "in budget"],
)
def test_a_stream_adds_up_to_the_whole_message(server, client, text, fields, expected):
    server.say(text + END)
    whole = client.messages.create(**request(**fields))
    with client.messages.stream(**request(**fields)) as stream:
        streamed = stream.get_final_message()
    assert summarize(whole) == summarize(streamed) == expected
    assert whole.usage.output_tokens == streamed.usage.output_tokens > 0
    usage = streamed.usage
    assert whole.usage.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_reply_and_its_results_go_back_into_the_prompt(server, client):
    server.say(f'<think>Hm</think><tool_call>{{"name": "time"}}</tool_call>{END}')
    content = client.messages.create(**request(tools=TOOLS)).content
    result = {"type": "tool_result", "tool_use_id": content[1].id, "is_error": True}
    answer = [
        result | {"content": [{"type": "text", "text": END}]},
        {"type": "text", "text": "So?"},
    ]
    turns = [("assistant", content), ("user", answer), ("assistant", "It is")]
    fields = {"system": "Be kind", "messages": [{"role": r, "content": c} for r, c in turns]}
    client.messages.create(**request(**fields))
    call = '{"name": "time", "arguments": {}}'
    texts = ["system\nBe kind", f"assistant\nHm{call}", f"tool\nError: {END}", "user\nSo?"]
    expected = "".join(f"<|im_start|>{text}{END}" for text in texts)
    assert last_prompt(server) == expected + "<|im_start|>assistant\nIt is"
    count = client.messages.count_tokens(model="m", **fields)
    assert count.input_tokens == len(server.engine.submitted[-1].prompt)


def test_sampling_fields_reach_the_engine(server, client):
    fields = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "max_tokens": 2}
    client.messages.create(**request(), extra_body=fields)
    assert {name: getattr(server.engine.submitted[0].sampling, name) for name in fields} == fields


def test_a_call_with_broken_arguments_is_text(server, client):
    server.say('<tool_call>{"name": "time", "arguments": {oops}}</tool_call>' + END)
    message = client.messages.create(**request(tools=TOOLS))
    assert summarize(message) == ([("text", "time {oops}")], "end_turn", None)


def test_a_failure_ends_the_stream_with_an_error(server, client):
    server.runner.script = [*server.say("Hi"), None]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(**request(stream=True)))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", 0),
        ("messages", [{"role": "user", "content": [{"type": "image", "source": {}}]}]),
        ("messages", [{"role": "user", "content": [{"type": "thinking", "thinking": "Hm"}]}]),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}]),
        ("tool_choice", {"type": "any"}),
        ("output_config", {"effort": "low"}),
    ],
)
def test_what_cannot_be_honoured_is_refused(client, field, value):
    with pytest.raises(anthropic.BadRequestError, match=f"{field}: "):
        client.messages.create(**request(**{field: value}))


@pytest.mark.parametrize(("template", "mode"), [("Hi", "enabled"), ("<think>", "disabled")])
def test_thinking_that_the_model_cannot_switch_is_refused(server, folder, client, template, mode):
    install(server, folder, template, reasoning_parser="qwen3" if mode == "disabled" else None)
    with pytest.raises(anthropic.BadRequestError, match="thinking: "):
        client.messages.create(**request(thinking={"type": mode}))


def test_the_key_and_errors_are_in_anthropics_form(launch):
    url = f"http://127.0.0.1:{launch(api_key='key').address[1]}"
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        assert client.messages.create(**request(max_tokens=1)).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.with_options(api_key="wrong").messages.create(**request())
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "authentication_error")
