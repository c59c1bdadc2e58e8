"""/tokenize, /detokenize and /tokenizer_info."""

import pytest

from tests.serve.api.turns import TOOLS, install

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "Hello, 世界!"


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_a_text_survives_the_round_trip(server, tokenizer, prefix):
    tokens = tokenizer.encode(TEXT)
    answer = server.fetch(f"{prefix}/tokenize", {"prompt": TEXT, "add_special_tokens": False})
    assert answer.json == {"tokens": tokens, "count": len(tokens), "max_model_len": 65536}
    answer = server.fetch(f"{prefix}/detokenize", {"tokens": tokens, "model": "any"})
    assert answer.json == {"text": TEXT, "prompt": TEXT}


def test_lm_eval_learns_the_special_tokens_and_the_template(server, tokenizer):
    info = server.fetch("/tokenizer_info").json
    assert info == {
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "chat_template": tokenizer.chat.source,
    }
    answer = server.fetch("/tokenize", {"prompt": info["eos_token"], "add_special_tokens": False})
    assert answer.json["tokens"] == [tokenizer.eos_token]


def test_batches_and_empty_inputs(server):
    batch = server.fetch("/tokenize", {"prompt": ["Hello", ""]}).json
    assert batch["count"] == [1, 0]
    assert server.fetch("/detokenize", {"tokens": batch["tokens"]}).json["text"] == ["Hello", ""]
    assert server.fetch("/detokenize", {"tokens": []}).json["text"] == ""


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"reasoning_effort": "none"},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_messages_become_the_prompt_of_a_chat(server, folder, fields):
    install(server, folder, tool_call_parser="hermes")
    server.chat(messages=HELLO, max_tokens=1, **fields)
    answer = server.fetch("/tokenize", {"messages": HELLO} | fields)
    assert answer.json["tokens"] == server.engine.submitted[0].prompt.tolist()


@pytest.mark.parametrize(
    ("skips", "text", "prompt"),
    [(None, "", "<|im_end|>"), (True, "", ""), (False, "<|im_end|>", "<|im_end|>")],
)
def test_special_tokens(server, tokenizer, skips, text, prompt):
    body = {"tokens": [tokenizer.eos_token], "skip_special_tokens": skips}
    assert server.fetch("/detokenize", body).json == {"text": text, "prompt": prompt}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "tools"),
        ("/tokenize", {"prompt": "a" * (2**20 + 1)}, "prompt"),
        ("/tokenize", {"messages": [{"role": "nobody"}]}, "messages"),
        ("/tokenize", {"messages": HELLO, "add_generation_prompt": False}, "add_generation_prompt"),
        *(("/detokenize", {"tokens": ids}, "tokens") for ids in ([-1], [49152], "a", None, [0.5])),
    ],
)
def test_a_refusal_names_the_field(server, path, body, field):
    answer = server.fetch(path, body)
    assert (answer.status, answer.json["param"]) == (400, field)
