import math

import pytest

from serve.request import Logprobs

STORY = 'Once 🦜 said "鱻\\n"\0 to me.<|endoftext|> The end is near.<|im_end|>'
HELLO = [{"role": "user", "content": "Hello"}]


def merge(events):
    """Assemble a stream's choices as a client would."""
    merged = {}
    for choice in (choice for event in events for choice in event["choices"]):
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        earlier = merged.get(choice["index"])
        assert not (earlier and earlier["finish_reason"])
        merged[choice["index"]] = extend(earlier, choice)
    return [merged[index] for index in sorted(merged)]


def extend(earlier, later):
    if isinstance(earlier, dict):
        return earlier | {key: extend(earlier.get(key), later[key]) for key in later}
    return earlier + later if isinstance(earlier, str | list) else later


@pytest.mark.parametrize("route", ["complete", "chat"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 0},
        {"max_tokens": 3},
        {"n": 3, "return_token_ids": True},
        {"stop": ["he en", "said no"]},
        {"stop": "鱻", "no_stop_trim": True, "top_logprobs": 2},
        {"ignore_eos": True, "skip_special_tokens": False, "top_logprobs": 0},
    ],
    ids=str,
)
def test_streamed_equals_whole(server, route, fields):
    server.say(STORY)
    fields = {"max_tokens": 60, "seed": 1} | fields
    if "top_logprobs" in fields:
        fields["logprobs"] = route == "chat" or fields["top_logprobs"]
    ask = getattr(server, route)
    ask(**fields)  # so that both find the prompt in the cache
    whole = ask(**fields).json
    *events, last = ask(**fields, stream=True, stream_options={"include_usage": True}).events
    assert merge(events) == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_token_ids_come_under_sglangs_names(server):
    tokens = server.say("one two")
    reply = server.complete(prompt=[[5, 6], [7]], max_tokens=2, return_token_ids=True).json
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [[5, 6], [7]]
    (choice,) = server.chat(max_tokens=2, return_token_ids=True).json["choices"]
    assert choice["response_token_ids"] == tokens
    (choice,) = server.chat(max_tokens=2, return_prompt_token_ids=True).json["choices"]
    assert choice["prompt_token_ids"] == list(server.engine.submitted[-1].prompt)


def test_an_overflow_is_told_in_the_words_that_clients_look_for(server):
    for fields in ({"max_tokens": 65536}, {"prompt": [5] * 65536}):
        assert "maximum context length is 65536" in server.complete(**fields).json["message"]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "matched"),
    [
        ({}, "one two three", "stop", 2),
        ({"max_tokens": 2}, "one two", "length", None),
        ({"max_tokens": 0}, "", "length", None),
        ({"max_tokens": 9, "max_completion_tokens": 1}, "one", "length", None),
        ({"ignore_eos": True, "max_tokens": 5}, "one two threeone", "length", None),
        ({"stop": "o th"}, "one tw", "stop", "o th"),
        ({"stop": "o th", "no_stop_trim": True}, "one two th", "stop", "o th"),
        ({"stop": ["", "three four"]}, "one two three", "stop", 2),
        ({"stop": "two three", "max_tokens": 2}, "one two", "length", None),
        ({"stop": "two", "max_tokens": 2}, "one ", "stop", "two"),
        ({"stop": "e", "min_tokens": 2}, "one two thr", "stop", "e"),
        ({"stop_token_ids": [827]}, "one", "stop", 827),
        ({"stop_token_ids": [827], "no_stop_trim": True}, "one two", "stop", 827),
        (
            {"no_stop_trim": True, "skip_special_tokens": False},
            "one two three<|im_end|>",
            "stop",
            2,
        ),
    ],
    ids=str,
)
def test_how_a_text_ends(server, fields, text, reason, matched):
    assert server.say("one two three<|im_end|>")[1] == 827
    [choice] = server.complete(**fields).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert choice["matched_stop"] == matched


@pytest.mark.parametrize("route", ["complete", "chat"])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user"])
def test_a_stop_string_may_name_a_special_token(server, route, stop):
    server.say("one<|endoftext|> two<|im_start|>user<|im_end|>")
    [choice] = getattr(server, route)(stop=stop).json["choices"]
    text = choice["text"] if route == "complete" else choice["message"]["content"]
    assert (text, choice["matched_stop"]) == ("one two", stop)


def test_a_stop_string_ends_the_work(server):
    tokens = server.say("one two three")
    reply = server.complete(stop="two", max_tokens=60000, return_token_ids=True).json
    assert reply["choices"][0]["token_ids"] == tokens[:2]
    assert reply["usage"]["completion_tokens"] == 2
    server.assert_unharmed()
    assert server.scheduler.progress < 100


@pytest.mark.parametrize("prompts", [["a b", "c"], [[5, 6], [7]]])
def test_a_batch_has_n_choices_for_each_prompt(server, prompts):
    reply = server.complete(prompt=prompts, n=2, max_tokens=3, seed=1).json
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert [(len(r.prompt), r.choice) for r in server.engine.submitted] == [
        (2, 0), (2, 1), (1, 0), (1, 1)
    ]  # fmt: skip
    usage = reply["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        3,
        12,
        15,
    )


def test_usage_counts_cached_tokens_once_for_a_prompt(server):
    usages = [server.complete(prompt=list(range(40)), n=2).json["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]


def test_usage_is_streamed_only_as_asked(server):
    assert not any("usage" in event for event in server.complete(stream=True).events)
    options = {"continuous_usage_stats": True}
    events = server.complete(stream=True, stream_options=options, max_tokens=3).events
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_official_client_reads_completions(server):
    server.say("one two three<|im_end|>")
    with server.client() as client:
        [choice] = client.completions.create(model="any", prompt="a", logprobs=2).choices
        chunks = list(client.completions.create(model="any", prompt="a", stream=True))
    assert choice.logprobs.tokens == ["one", " two", " three", "<|im_end|>"]
    assert choice.logprobs.text_offset == [0, 3, 7, 13]
    assert [sorted(top.values()) for top in choice.logprobs.top_logprobs] == [[-2, -1]] * 4
    assert [chunk.choices[0].text for chunk in chunks] == ["one", " two", " three", ""]


def test_the_official_client_reads_chat(server):
    server.say("Hi 🦜<|im_end|>")
    asked = {"model": "any", "messages": HELLO, "logprobs": True, "top_logprobs": 1}
    with server.client() as client:
        whole = client.chat.completions.create(**asked)
        with client.chat.completions.stream(**asked) as stream:
            assembled = stream.get_final_completion()
    for [choice] in (whole.choices, assembled.choices):
        assert (choice.message.role, choice.message.content) == ("assistant", "Hi 🦜")
        data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert data.decode() == "Hi 🦜<|im_end|>"


def test_the_logprob_of_a_masked_token_is_a_number(server):
    server.runner._logprobs = lambda token, _: Logprobs(-math.inf, [(token, -math.inf)])
    logprobs = server.complete(logprobs=1, max_tokens=1).json["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [*logprobs["top_logprobs"][0].values()] == [-9999]
    reply = server.chat(logprobs=True, top_logprobs=1, max_tokens=1).json
    [entry] = reply["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999


def test_an_http_1_0_client_gets_a_stream_without_chunks(server):
    answer = server.finish(server.begin(version="1.0", stream=True, max_tokens=3))
    assert "Transfer-Encoding" not in answer.headers
    assert len(answer.events) == 3


def test_an_engine_error_is_a_500_or_an_error_event(server):
    server.runner.script = [1000, None]
    answer = server.complete(n=2)
    assert (answer.status, answer.json["type"]) == (500, "InternalServerError")
    text, error = server.complete(stream=True).events
    assert text["choices"][0]["finish_reason"] is None
    assert error == {"error": answer.json}
    server.assert_unharmed()


def test_a_fault_in_rendering_ends_only_that_request(server):
    server.runner._logprobs = lambda *_: None
    assert server.complete(logprobs=1, stream=True).events[-1]["error"]["code"] == 500
    assert server.complete(logprobs=1).json["code"] == 500
    server.assert_unharmed()


def test_a_percent_sign_in_a_name_or_the_text_streams_as_it_is(server):
    num_tokens = len(server.say("one 100%b two %% three"))
    events = server.complete(stream=True, rid="5%s", max_tokens=num_tokens).events
    assert {event["id"] for event in events} == {"5%s"}
    assert "".join(event["choices"][0]["text"] for event in events) == "one 100%b two %% three"
