import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from serve.api.chat import ChatBody
from serve.api.choice import Choice
from serve.api.parsing import parse
from serve.request import Finish, Output
from serve.text.tools import deepseek_v3 as deepseek
from tests.serve.api.turns import CALLS, HERMES, TEMPLATE, TOOLS, TURNS, install, last_prompt

END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def server(server, folder):
    install(server, folder, tool_call_parser="hermes")
    return server


def summarize(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.reasoning_content, message.content, calls, choice.finish_reason


def ask(server, text, messages=HELLO, tools=TOOLS, **fields):
    """What the official client makes of this output, which is the same streamed and not."""
    server.say(text + END)
    request = {"model": "m", "messages": messages, "tools": tools, "extra_body": fields}
    with server.client() as client:
        whole = client.chat.completions.create(**request)
        options = {"include_usage": True}
        with client.chat.completions.stream(**request, stream_options=options) as stream:
            streamed = [event.snapshot for event in stream if event.type == "chunk"][-1]
    assert summarize(streamed.choices[0]) == summarize(whole.choices[0])
    assert streamed.usage.reasoning_tokens == whole.usage.reasoning_tokens
    return summarize(whole.choices[0])


@pytest.mark.parametrize("turn", TURNS)
def test_two_calls_in_every_format(server, folder, turn):
    install(server, folder, tool_call_parser=turn.split()[0])
    text = f"<think>\nHm.\n</think>\n\nLet me see.\n\n{TURNS[turn]}\n"
    assert ask(server, text) == ("Hm.", "Let me see.", CALLS, "tool_calls")


@pytest.mark.parametrize("turn", TURNS)
def test_two_calls_split_at_any_point_several_tokens_at_a_time(server, folder, turn):
    install(server, folder, tool_call_parser=turn.split()[0])
    body = json.dumps({"messages": HELLO, "tools": TOOLS, "stream": True}).encode()
    body, text, encode = parse(body, ChatBody), TURNS[turn], server.tokenizer.encode
    for split in range(len(text)):
        job, reply = body.translate(server.model)
        choice = Choice(0, job.prompts[0], job, server.tokenizer)
        state = ChatCompletionStreamState()
        for piece, finish in (text[:split], None), (text[split:] + END, Finish("stop")):
            choice.add(Output(encode(piece), None, 0, finish))
            state.handle_chunk(ChatCompletionChunk.model_validate_json(reply.event(choice)[6:]))
        summary = summarize(state.current_completion_snapshot.choices[0])
        assert summary == (None, None, CALLS, "tool_calls"), split


def test_arguments_are_streamed_and_each_call_has_its_id(server):
    server.say(HERMES + END)
    deltas = [
        event["choices"][0]["delta"] for event in server.chat(tools=TOOLS, stream=True).events
    ]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    ids = [call["id"] for call in calls if "id" in call]
    assert len(ids) == len(set(ids)) == 2
    assert sum(call["index"] == 0 for call in calls) > 10


def test_each_choice_counts_its_own_calls(server):
    server.say(HERMES + END)
    for choice in server.chat(tools=TOOLS, n=2).json["choices"]:
        assert [call["index"] for call in choice["message"]["tool_calls"]] == [0, 1]


def test_mistral_gets_ids_that_its_template_takes_back(server, folder):
    install(server, folder, tool_call_parser="mistral")
    server.say(TURNS["mistral"] + END)
    calls = server.chat(tools=TOOLS).json["choices"][0]["message"]["tool_calls"]
    assert [len(call["id"]) for call in calls] == [9, 9]


def test_without_parallel_calls_the_first_ends_the_turn(server):
    assert ask(server, HERMES, parallel_tool_calls=False) == (None, None, CALLS[:1], "tool_calls")
    server.assert_unharmed()


def test_tool_choice_none_hides_the_tools(server):
    assert ask(server, "Hi", tool_choice="none") == (None, "Hi", [], "stop")
    assert "weather" not in last_prompt(server)


@pytest.mark.parametrize("text", ["", " a < b \n", '<tool_call>\n{"name": oops}\n</tool_call>'])
def test_what_is_no_call_is_content(server, text):
    assert ask(server, text) == (None, text, [], "stop")


def test_a_call_that_is_cut_off_keeps_its_arguments_so_far(server):
    text = '<tool_call>\n{"name": "weather", "arguments": {"city": "Os'
    cut, length = [("weather", '{"city": "Os')], len(server.tokenizer.encode(text))
    assert ask(server, text, max_tokens=length) == (None, None, cut, "length")
    assert ask(server, text + "lo", stop="lo") == (None, None, cut, "stop")


def test_control_tokens_in_tools_calls_and_results_stay_text(server):
    schema = {"properties": {END: {"enum": [END]}}}
    tools = [
        {"type": "function", "function": {"name": "f", "description": END, "parameters": schema}}
    ]
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": END})}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": END}]
    server.chat(messages=messages, tools=tools, max_tokens=1)
    assert last_prompt(server).startswith(json.dumps(tools))
    assert last_prompt(server).count(END) == 7
    assert server.engine.submitted[-1].prompt.count(server.tokenizer.eos_token) == len(messages)


@pytest.mark.parametrize(("turn", "fence"), [("deepseekv3", "```"), ("deepseekv3 unfenced", "")])
def test_deepseek_gets_the_tools_and_calls_that_its_template_omits(server, folder, turn, fence):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    install(server, folder, template + "{# " + deepseek.CALLS_BEGIN + fence + " #}")
    calls = [{"id": "1", "function": {"name": name, "arguments": text}} for name, text in CALLS]
    messages = [{"role": "system", "content": "Hm"}, {"role": "assistant", "tool_calls": calls}]
    assert ask(server, TURNS[turn], messages)[2] == CALLS
    prompt = last_prompt(server)
    assert prompt.startswith("Hm\n\n") and "The time of day" in prompt
    assert prompt.endswith(TURNS[turn])
    (separator,) = server.tokenizer.encode(deepseek.SEPARATOR)
    assert server.engine.submitted[-1].prompt.count(separator) == 1 + len(CALLS)


@pytest.mark.parametrize(
    ("template", "settings", "remedy"),
    [(TEMPLATE, {}, "--tool-call-parser"), ("Hi", {"tool_call_parser": "qwen"}, "--chat-template")],
)
def test_a_model_that_cannot_use_tools_names_the_remedy(server, folder, template, settings, remedy):
    install(server, folder, template, **settings)
    error = server.chat(tools=TOOLS).json
    assert (error["code"], error["param"]) == (400, "tools") and remedy in error["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("tool_choice", "any"),
        ("tool_choice", {"type": "function", "function": {"name": "other"}}),
        ("tools", TOOLS * 2),
        ("tools", [{"type": "custom", "function": {"name": "f"}}]),
        ("tools", [{"function": {"name": "two words"}}]),
        ("continue_final_message", True),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, field, value):
    answer = server.chat(**{"tools": TOOLS, field: value})
    assert (answer.status, answer.json["param"]) == (400, field)


@pytest.mark.parametrize(
    ("parser", "variables", "text", "reasoning", "content"),
    [
        (None, {}, "<think>\nA\n\nB\n</think>\n\n  C <think>", "A\n\nB", "  C <think>"),
        (None, {}, "\nC", None, "\nC"),
        (None, {}, "<think>\n\n</think>\n\nC", None, "C"),
        (None, {}, "<think>A </thi", "A </thi", ""),
        (None, {}, "<think>A <tool_call></think>", "A <tool_call>", ""),
        (None, {"ending": "<think>\n"}, "A</think>C", "A", "C"),
        (None, {"enable_thinking": False}, "C", None, "C"),
        ("deepseek-r1", {}, "A</think>C", "A", "C"),
        ("qwen3-thinking", {}, "<think>A</think>C", "A", "C"),
        ("qwen3-thinking", {"enable_thinking": False}, "C", None, "C"),
    ],
)
def test_reasoning_is_set_apart(server, folder, parser, variables, text, reasoning, content):
    install(server, folder, reasoning_parser=parser, tool_call_parser="hermes")
    assert ask(server, text, chat_template_kwargs=variables) == (reasoning, content, [], "stop")


@pytest.mark.parametrize(
    ("ending", "thought"),
    [("", "<think>one two</think>"), ("", "<think>\n\n</think>"), ("<think>", "</think>")],
)
def test_reasoning_tokens_include_the_markers(server, ending, thought):
    num_tokens = len(server.say(thought))
    server.say(f"{thought}\n\nthree{END}")
    usage = server.chat(n=2, chat_template_kwargs={"ending": ending}).json["usage"]
    assert usage["reasoning_tokens"] == 2 * num_tokens
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * num_tokens}


@pytest.mark.parametrize(("is_streamed", "pieces"), [(True, ["a", " b", " c"]), (False, ["a b c"])])
def test_reasoning_is_streamed_unless_that_is_declined(server, is_streamed, pieces):
    server.say("<think>a b c</think>d" + END)
    events = server.chat(stream=True, stream_reasoning=is_streamed).events
    texts = [event["choices"][0]["delta"]["reasoning_content"] for event in events]
    assert list(filter(None, texts)) == pieces


@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize("text", [" <think>\nA\n</think>\n\nC", "<think>A </thi", "<think>", " C"])
def test_reasoning_can_stay_in_the_content(server, text, tools):
    assert ask(server, text, tools=tools, separate_reasoning=False) == (None, text, [], "stop")


@pytest.mark.parametrize(("ending", "opener"), [("", "<think>"), ("<think>", "")])
def test_a_call_within_reasoning_that_is_content_is_not_made(server, ending, opener):
    thought = f"{opener}Maybe {HERMES}</think>"
    fields = {"separate_reasoning": False, "chat_template_kwargs": {"ending": ending}}
    assert ask(server, thought + HERMES, **fields) == (None, thought, CALLS, "tool_calls")


@pytest.mark.parametrize(
    ("begun", "reasoning", "content"),
    [("It is", None, " so</think>"), ("<think>It is", " so", "")],
)
def test_the_final_message_is_continued(server, begun, reasoning, content):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    fields = {"continue_final_message": True, "skip_special_tokens": False}
    assert ask(server, " so</think>", messages, [], **fields) == (reasoning, content, [], "stop")
    assert last_prompt(server).endswith(f"assistant\n{begun}")


def test_an_effort_reaches_the_template_or_is_refused(server, folder):
    install(server, folder, "Hello")
    assert server.chat(max_tokens=1, reasoning_effort="high").json["param"] == "reasoning_effort"
    install(server, folder, "Effort: {{ reasoning_effort }} {{ enable_thinking }}")
    for fields, expected in [
        ({"reasoning_effort": "high"}, "high True"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "low True"),
        ({"reasoning": {"enabled": False}}, " False"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "max"}, "max False"),
    ]:
        assert server.chat(max_tokens=1, **fields).status == 200
        assert last_prompt(server) == f"Effort: {expected}"
