import pytest

from serve.config import parse_config


@pytest.fixture
def parse(tmp_path):
    def parse(text):
        (tmp_path / "server.yaml").write_text(text, encoding="utf-8")
        return parse_config([f"--config={tmp_path / 'server.yaml'}"])

    return parse


@pytest.mark.parametrize(
    ("text", "option", "expected"),
    [
        ("served-model-name: 1.10", "served_model_name", "1.10"),
        ("served-model-name: no", "served_model_name", "no"),
        ("revision: True", "revision", "True"),
        ("log-requests: on", "log_requests", True),
        ("disable-decode-cuda-graph: no", "disable_cuda_graph", False),
        ("enable-lora: false", "notices", ()),
        ("a-switch-of-another-server: false", "notices", ()),
        ("revision: 0123456", "revision", "0123456"),
        ("api-key: 12e45", "api_key", "12e45"),
        ("allowed-hosts: [1.10]", "allowed_hosts", ("1.10",)),
        ("json-model-override-args: {a: 1e6}", "json_model_override_args", {"a": 1e6}),
        ("\ufeffmax-total-tokens: 32_768\r\n", "max_total_tokens", 32768),
        ("# port: 1\n", "port", 30000),
    ],
)
def test_a_value_means_what_it_would_on_the_command_line(parse, text, option, expected):
    assert getattr(parse(text), option) == expected


def test_the_file_may_be_named_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "own.yaml").write_text("port: 7")
    assert parse_config(["--config=~/own.yaml"]).port == 7


def test_only_a_switch_can_be_off(parse, capsys):
    with pytest.raises(SystemExit):
        parse("speculative-algorithm: off")
    assert "--speculative-algorithm" in capsys.readouterr().err


def test_a_syntax_error_is_located_but_not_quoted(parse, capsys):
    with pytest.raises(SystemExit):
        parse("port: 1\n\tapi-key: secret\n")
    message = capsys.readouterr().err
    assert "see line 2" in message
    assert "secret" not in message
