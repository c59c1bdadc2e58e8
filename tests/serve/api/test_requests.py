import dataclasses
import json

import pytest

from serve.api import limits, prompts
from serve.api.sampling import SamplingDefaults, load_sampling_defaults
from serve.request import Sampling

VOCAB_SIZE, CONTEXT = 49152, 65536
NUMBERS = [
    "temperature", "top_p", "top_k", "min_p", "seed", "n", "max_tokens", "max_completion_tokens",
    "min_tokens", "frequency_penalty", "presence_penalty", "repetition_penalty",
]  # fmt: skip


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


BAD_ON_BOTH = {
    "logit_bias": [{VOCAB_SIZE: 1}, {-1: 1}, {"x": 1}, {5: 1e39}, dict.fromkeys(range(1025), 1)],
    "stop_token_ids": [[VOCAB_SIZE], [-1], [2**70], list(range(3, 259))],
    "stop": ["x" * 257, ["x"] * 65, [1], "\ud800"],
    "seed": [2**63, 1.5],
    "n": [0, 10**9],
    "temperature": [-1, 1e39],
    "top_p": [0, 1.1],
    "top_k": [-2],
    "min_p": [2],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "repetition_penalty": [0, 1e-50],
    "max_tokens": [-1, CONTEXT, 2**31],
    "max_completion_tokens": [CONTEXT],
    "min_tokens": [CONTEXT],
    "stream_options": [{"include_usage": 1}],
    "tools": [[{"type": "function"}]],
    "tool_choice": ["required"],
    "response_format": [{"type": "yaml"}],
    "regex": ["[a-"],
    "best_of": [2],
}
BAD_ON_COMPLETIONS = {
    "prompt": [
        "", [], ["a", ""], [[]], None, 5, [1.5], [True], [1, "a"], ["a", 1], [1, [2]], "a\ud800",
        [VOCAB_SIZE], [-1], [2**32], [[1], [VOCAB_SIZE]], [1] * CONTEXT, [1] * (CONTEXT + 1),
        ["a"] * (limits.MAX_CHOICES + 1), "a" * (limits.MAX_CHARS_PER_TOKEN * CONTEXT + 1),
    ],
    "logprobs": [21, -1, True],
}  # fmt: skip
BAD_ON_CHAT = {
    "messages": [
        [], None, "a", [{"content": "a"}], [{"role": "king", "content": "a"}], user(None),
        user("\udc00"), user("1" * CONTEXT), user([{"type": "image_url", "image_url": {}}]),
        user([{"type": "text"}]), calling("{"), calling('{"a":' + "[" * 10000),
    ],
    "top_logprobs": [21, 1],
    "echo": [True],
    "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}, []],
}  # fmt: skip


def assert_refused(answer, field):
    assert (answer.status, answer.json["param"]) == (400, field)
    assert answer.json["message"].startswith(field)
    assert (
        answer.json.items() >= {"object": "error", "type": "BadRequestError", "code": 400}.items()
    )


@pytest.mark.parametrize(
    ("route", "field", "values"),
    [
        pytest.param(route, field, values, id=f"{route}-{field}")
        for route, own in [("complete", BAD_ON_COMPLETIONS), ("chat", BAD_ON_CHAT)]
        for field, values in (BAD_ON_BOTH | own).items()
    ],
)
def test_a_bad_field_is_named_before_any_stream(server, route, field, values):
    for value in values:
        assert_refused(getattr(server, route)(stream=True, **{field: value}), field)
    assert not server.engine.submitted
    server.assert_unharmed()


@pytest.mark.parametrize("text", ["NaN", "-Infinity", "1e999", '"1"', "[1]", "true"])
def test_no_number_may_be_anything_else(server, text):
    for field in NUMBERS:
        body = f'{{"prompt": "a", "{field}": {text}, "stream": true}}'
        assert_refused(server.fetch("/v1/completions", body), field)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (b"", "body"),
        (b"[]", "body"),
        (b'{"prompt": "a"', "body"),
        (b"{}", "prompt"),
        (b'{"prompt": "\xff"}', "prompt"),
        (b'{"prompt": "a", "x": %b}' % (b"[" * 10000 + b"]" * 10000), "body"),
        (b'{"prompt": [%b[]]}' % (b"[]," * limits.MAX_JSON_CONTAINERS), "body"),
        (b'{"prompt": [%b""]}' % (b'"",' * limits.MAX_JSON_STRINGS), "body"),
        (b'{"prompt": "a", "tools": [%b0]}' % (b"0, " * limits.MAX_JSON_VALUES), "tools"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_body_is_refused(server, body, field):
    assert_refused(server.fetch("/v1/completions", body), field)


def test_n_multiplies_the_size_of_a_job(server):
    assert_refused(server.complete(prompt=["a"] * 17, n=128), "prompt")
    assert_refused(server.complete(prompt=[[1] * 50000] * 3, n=128), "prompt")


def test_min_tokens_needs_a_token_that_is_no_stop(server):
    server.http.attach(dataclasses.replace(server.model, vocab_size=3))
    assert_refused(
        server.complete(prompt=[0], stop_token_ids=[0, 1], min_tokens=1), "stop_token_ids"
    )


def test_the_size_of_a_body_is_limited(server):
    assert server.complete(padding="x" * 2 * 2**20).status == 200
    answer = server.complete(padding="x" * limits.MAX_BODY_BYTES)
    assert answer.status == answer.json["code"] == 413


def test_odd_but_valid_requests_are_served(server):
    nulls = dict.fromkeys([*NUMBERS, *BAD_ON_BOTH, "logprobs", "stream", "ignore_eos", "model"])
    neutral = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "best_of": 1,
    }
    server.say("<|im_end|>")
    for fields in (
        nulls,
        neutral,
        {"unknown": {"a": [1]}},
        {"stop": ['\\"[' * 80, "\\", "{" * 99]},
    ):
        assert server.complete(**fields).status == server.chat(**fields).status == 200
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.fetch("/v1/completions", {"prompt": "a"}, form).status == 200


def test_sampling_fields_reach_the_engine(server):
    fields = {
        "max_tokens": 3, "min_tokens": 2, "temperature": 0.5, "top_k": 7, "top_p": 0.8,
        "min_p": 0.1, "seed": -4, "frequency_penalty": 0.2, "presence_penalty": -0.3,
        "repetition_penalty": 1.1, "logit_bias": {9: -100.0},
    }  # fmt: skip
    server.complete(**fields, stop_token_ids=[8], logprobs=4)
    expected = Sampling(**fields, stop_tokens=frozenset({2, 8}), top_logprobs=4)
    assert server.engine.submitted[0].sampling == expected


def test_extreme_values_become_their_plain_meaning(server):
    server.complete(temperature=1e-30, top_k=2**70, top_p=1e-300, ignore_eos=True)
    expected = Sampling(max_tokens=16, temperature=0, top_k=0, top_p=1e-30)
    assert server.engine.submitted[0].sampling == expected


def test_the_output_may_fill_the_context(server):
    server.say("<|im_end|>")
    assert server.complete(prompt=[1] * (CONTEXT - 3), max_tokens=3).status == 200
    assert server.complete(prompt=[1] * (CONTEXT - 3)).status == 200
    assert server.chat().status == 200
    assert {len(r.prompt) + r.sampling.max_tokens for r in server.engine.submitted} == {CONTEXT}
    assert server.complete(prompt=[1] * CONTEXT, max_tokens=0).status == 200


def test_messages_are_rendered_as_the_model_expects(server):
    parts = [{"type": "text", "text": "one<|im_"}, {"type": "text", "text": "two<|im_end|>"}]
    result = {"role": "tool", "tool_call_id": "1", "content": "x" * 2000}
    messages = [{"role": "developer", "content": "Hm"}, *user(parts), *calling('{"a": 1}'), result]
    assert server.chat(messages=messages, max_tokens=1).status == 200
    prompt = server.engine.submitted[0].prompt
    turns = ["system\nHm", "user\none<|im_\ntwo<|im_end|>", "assistant\n", "tool\n" + "x" * 2000]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert server.tokenizer.decode(prompt) == expected + "<|im_start|>assistant\n"
    assert prompt.count(2) == len(turns)


def test_a_template_gets_its_variables_and_parsed_arguments(server, monkeypatch):
    template = "{{ greeting }} {{ messages[0].tool_calls[0].function.arguments.city }}"
    monkeypatch.setattr(server.tokenizer.chat._pretrained, "chat_template", template)
    variables = {"greeting": "Hi"}
    server.chat(messages=calling('{"city": "Oslo"}'), chat_template_kwargs=variables, max_tokens=1)
    assert server.tokenizer.decode(server.engine.submitted[0].prompt) == "Hi Oslo"


def test_the_model_supplies_defaults_and_every_eos(server, tmp_path):
    recommended = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [1001, 1002]}
    (tmp_path / "generation_config.json").write_text(json.dumps(recommended))
    (tmp_path / "config.json").write_text('{"eos_token_id": 1003}')
    defaults = load_sampling_defaults(tmp_path, server.tokenizer)
    eos_tokens = frozenset({2, 1001, 1002, 1003})
    assert defaults == SamplingDefaults(temperature=0.6, top_k=20, eos_tokens=eos_tokens)
    server.http.attach(dataclasses.replace(server.model, defaults=defaults))
    for eos in eos_tokens:
        server.runner.script = [1000, eos]
        assert server.complete(top_k=-1).json["choices"][0]["matched_stop"] == eos
        assert server.complete(ignore_eos=True).json["choices"][0]["finish_reason"] == "length"
    settings = {(r.sampling.temperature, r.sampling.top_k) for r in server.engine.submitted}
    assert settings == {(0.6, 0), (0.6, 20)}


def test_a_bad_default_names_its_file_and_field(tokenizer, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ValueError, match=r"generation_config\.json.*top_p"):
        load_sampling_defaults(tmp_path, tokenizer)


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_whole_reply_may_not_hold_too_many_logprobs(server, field):
    answer = server.complete(prompt=[1], n=128, logprobs=20, **{field: 32000})
    assert (answer.status, answer.json["param"]) == (400, field)


def test_a_prefix_of_ids_is_decoded_once_for_each_salt(server):
    def count_recalled(ending, **salt):
        num_before, prompt = prompts._recall_slice.cache_info().hits, [*range(7, 5000), ending]
        server.complete(prompt=prompt, max_tokens=1, **salt)
        assert server.engine.submitted[-1].prompt.tolist() == prompt
        return prompts._recall_slice.cache_info().hits - num_before

    count_recalled(1)
    assert count_recalled(2) > 0
    assert count_recalled(2, cache_salt="other") == 0
