import logging
import threading
from contextlib import suppress

import openai
import pytest

from serve.api import limits, pipeline, prompts
from serve.health import Health
from serve.request import Finish

LONG = 60000  # tokens that no test waits for


def read_until_closed(client):
    data = b""
    with client, suppress(ConnectionResetError):
        while chunk := client.recv(65536):
            data += chunk
    return data


def test_only_health_answers_until_a_model_is_attached(launch):
    server = launch(is_attached=False)
    server.health = Health("loading", "reading weights")
    health = server.fetch("/health")
    assert (health.status, health.json) == (503, {"state": "loading", "reason": "reading weights"})
    for answer in (server.fetch("/v1/models"), server.fetch("/health_generate"), server.chat()):
        assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
    server.http.attach(server.model)
    server.health = Health("ready", "")
    assert server.fetch("/health").status == 200
    assert not server.engine.submitted
    assert server.fetch("/health_generate").status == 200
    assert [request.sampling.max_tokens for request in server.engine.submitted] == [1]


def test_health_generate_gives_up_on_a_stuck_engine(server, monkeypatch):
    monkeypatch.setattr("serve.api.server.PROBE_TIMEOUT_S", 0.05)
    server.runner.may_run.clear()
    assert server.fetch("/health_generate").status == 503
    assert not server.scheduler.requests


@pytest.mark.parametrize(("module", "name"), [(pipeline, "parse"), (prompts, "_decode_slice")])
def test_health_answers_in_the_midst_of_a_large_body(server, monkeypatch, module, name):
    has_begun, may_end, real = threading.Event(), threading.Event(), getattr(module, name)

    def held(*arguments):
        has_begun.set()
        may_end.wait(60)
        return real(*arguments)

    monkeypatch.setattr(module, name, held)
    client = server.begin(prompt=[10000] * 50000, max_tokens=1)
    try:
        assert has_begun.wait(60)
        assert server.fetch("/health").status == 200
    finally:
        may_end.set()
    assert server.finish(client).status == 200


def test_models(server):
    with server.client() as client:
        [card] = client.models.list()
        assert (card.id, card.root, card.max_model_len) == ("org/smol", "root", 65536)
        assert client.models.retrieve("org/smol") == card
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("other")


def test_a_wrong_path_or_method_gets_a_json_error(server):
    assert server.fetch("/v1/nothing").json["type"] == "NotFoundError"
    assert server.fetch("/v1/completions").json["code"] == 405


def test_the_api_key_guards_all_but_health(launch):
    server = launch(api_key="sesame")
    for value in ("", "sesame", "Bearer ", "Bearer sesame2", "Basic sesame", "Bearer \xff"):
        assert server.fetch("/v1/models", headers={"Authorization": value}).status == 401
    assert server.complete().status == 401
    assert server.fetch("/v1/models", headers={"Authorization": "Bearer sesame"}).status == 200
    assert server.fetch("/health").status == server.fetch("/health_generate").status == 200


def test_keys_and_prompts_stay_out_of_the_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    client = server.connect()
    client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization Bearer sesame\r\n\r\n")
    assert b" 400 " in read_until_closed(client)
    assert server.complete(prompt="sesame").status == 200
    assert server.complete(prompt=["sesame", ""]).status == 400
    assert "sesame" not in caplog.text


def test_a_draining_server_refuses_new_work_and_ends_the_old(server):
    server.runner.may_run.clear()
    client = server.begin(stream=True, max_tokens=5)
    server.wait_until(lambda: server.scheduler.requests)
    server.call(server.engine.drain)
    refusal = server.complete(stream=True)
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    server.stop()
    assert server.finish(client).events[-1]["choices"][0]["finish_reason"] == "length"


def test_the_last_error_reaches_clients_before_the_server_closes(server):
    server.runner.may_run.clear()
    streamed, whole = server.begin(stream=True), server.begin()
    server.wait_until(lambda: len(server.scheduler.requests) == 2)
    server.call(server.engine.fail_all, Finish("unavailable", "out of time"))
    server.stop()
    answer = server.finish(whole)
    assert (answer.status, answer.json["message"]) == (503, "out of time")
    assert server.finish(streamed).events == [{"error": answer.json}]


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_ends_running_and_queued_work(server, stream):
    with server.begin(stream=stream, max_tokens=LONG, n=12):
        server.wait_until(lambda: server.scheduler.progress and server.scheduler.num_waiting)
    server.assert_unharmed()
    assert server.scheduler.progress < LONG


def test_a_reader_that_falls_behind_gets_its_text_in_fewer_events(server):
    fields = {"max_tokens": 1500, "seed": 1, "n": 2}
    client = server.begin(stream=True, **fields)
    server.wait_until(lambda: server.scheduler.progress == 3000)
    choices = [event["choices"][0] for event in server.finish(client).events]
    assert len(choices) < 1000
    texts = ["".join(c["text"] for c in choices if c["index"] == index) for index in range(2)]
    assert texts == [choice["text"] for choice in server.complete(**fields).json["choices"]]


def test_a_reader_that_never_reads_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.1)
    client = server.begin(stream=True, max_tokens=LONG)
    server.wait_until(lambda: server.scheduler.progress and not server.scheduler.requests)
    assert b"[DONE]" not in read_until_closed(client)
    assert server.scheduler.progress < LONG
    server.assert_unharmed()


def test_a_whole_reply_that_is_never_read_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.1)
    client = server.begin(max_tokens=100, logprobs=20)
    server.wait_until(lambda: server.scheduler.progress)
    server.wait_until(lambda: not server.http._runner.server.connections)
    assert b'"usage"' not in read_until_closed(client)


def test_a_body_that_drips_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_S", 0.1)
    client = server.connect()
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    answer = server.finish(client)
    assert (answer.status, answer.headers["Connection"]) == (408, "close")


def test_headers_that_never_end_are_given_up_on(launch, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_TIMEOUT_S", 0.1)
    client = launch().connect()
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x")
    assert read_until_closed(client) == b""
