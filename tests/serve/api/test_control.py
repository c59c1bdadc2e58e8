"""Aborting requests and flushing the cache."""

from dataclasses import replace

import pytest

from serve.api.access import Address

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
GUARDED = [("/flush_cache", None), ("/flush_cache", b""), ("/abort_request", {"abort_all": True})]
GUARDED += [("/pause_generation", b""), ("/continue_generation", b"")]


def begin(server, **fields):
    client = server.begin(path="/generate", sampling_params=ENDLESS, **fields)
    server.wait_until(lambda: server.scheduler.progress)
    return client


def test_abort_ends_one_choice_or_a_whole_batch(server):
    client = begin(server, text=["a"] * 10, rid="job")
    for rid, num_left in (("jo", 10), ("job_9", 9), ("job_0", 8), ("job", 0)):
        answer = server.fetch("/abort_request", {"rid": rid})
        assert (answer.status, answer.body, len(server.scheduler.requests)) == (200, b"", num_left)
    items = server.finish(client).json
    assert {item["meta_info"]["finish_reason"]["type"] for item in items} == {"abort"}
    assert items[0]["output_ids"] and not items[9]["output_ids"]
    server.assert_unharmed()


def test_abort_all_ends_the_requests_of_every_route(server):
    server.runner.may_run.clear()
    native = server.begin(path="/generate", text="a", stream=True)
    other = server.begin()
    turn = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 9}
    chat = server.begin(path="/v1/chat/completions", stream=True, **turn)
    messages = [server.begin(path="/v1/messages", stream=s, **turn) for s in (False, True)]
    server.wait_until(lambda: len(server.scheduler.requests) == 5)
    assert server.fetch("/abort_request", {"rid": ""}).status == 400
    assert server.fetch("/abort_request", {"abort_all": True}).status == 200
    assert server.finish(native).events[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.finish(other).json["choices"][0]["finish_reason"] == "abort"
    assert server.finish(chat).events[-1]["choices"][0]["finish_reason"] == "abort"
    assert all(b'"stop_reason":"abort"' in server.finish(client).body for client in messages)
    server.runner.may_run.set()
    server.assert_unharmed()


def test_a_flush_forgets_every_prefix(server):
    def count_cached():
        usage = server.complete(prompt=[5] * 40, max_tokens=1).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [count_cached(), count_cached()] == [0, 32]
    assert server.fetch("/flush_cache").status == 200
    assert server.scheduler.pool.num_free == server.scheduler.capacity.num_pages
    assert [count_cached(), count_cached()] == [0, 32]


def test_a_flush_needs_an_idle_engine_and_can_wait_for_one(server):
    with begin(server, text="a"):
        for query in ("", "?timeout=0.02", "?timeout=nan", "?timeout=soon"):
            assert server.fetch(f"/flush_cache{query}").status == 400
        waiting = server.begin(path="/flush_cache?timeout=15")
    assert server.finish(waiting).status == 200


@pytest.mark.parametrize(("path", "body"), GUARDED)
def test_the_admin_key_is_needed_once_it_is_set(launch, path, body):
    server = launch(api_key="user", admin_key="admin")
    for key, status in (("wrong", 401), ("user", 403), ("admin", 200)):
        assert server.fetch(path, body, {"Authorization": f"Bearer {key}"}).status == status


def test_a_public_server_without_an_admin_key_only_aborts_by_name(server):
    assert server.fetch("/flush_cache").status == 200
    server.http._access = replace(server.http._access, listener=Address("0.0.0.0", 1))
    assert [server.fetch(path, body).status for path, body in GUARDED] == [403] * len(GUARDED)
    assert server.fetch("/abort_request", {"rid": "mine"}).status == 200


@pytest.mark.parametrize("mode", [None, "retract", "in_place"])
def test_a_pause_holds_requests_until_generation_continues(server, mode):
    running = begin(server, text="a", rid="running")
    assert server.fetch("/pause_generation", {"mode": mode} if mode else b"").status == 200
    server.wait_until(lambda: server.engine.is_idle)
    late = server.begin(max_tokens=2)
    expected = {None: (0, 1), "retract": (0, 2), "in_place": (1, 1)}[mode]
    server.wait_until(
        lambda: (server.scheduler.num_running, server.scheduler.num_waiting) == expected
    )
    assert server.fetch("/continue_generation", b"").status == 200
    assert server.finish(late).json["usage"]["completion_tokens"] == 2
    running.close()
    server.assert_unharmed()


def test_a_flush_after_a_retraction_waits_for_the_steps_in_flight(server, monkeypatch):
    with begin(server, text="a"):
        server.runner.may_run.clear()
        assert server.fetch("/pause_generation", {"mode": "retract"}).status == 200
        flush, pool = server.scheduler.pool.flush, server.scheduler.pool
        monkeypatch.setattr(pool, "flush", lambda: flush() or server.runner.may_run.set())
        assert server.fetch("/flush_cache").status == 200


def test_an_update_of_the_weights_always_needs_the_admin_key(server, launch, tmp_path):
    path, body = "/update_weights_from_disk", {"model_path": str(tmp_path)}
    assert server.fetch(path, body).status == 403
    assert launch(admin_key="admin").fetch(path, body).status == 401


def test_only_an_update_that_succeeds_changes_the_version(launch, tmp_path):
    def update(path, **fields):
        body = {"model_path": str(path), "weight_version": "2"} | fields
        return server.fetch("/update_weights_from_disk", body, {"Authorization": "Bearer admin"})

    server = launch(admin_key="admin")
    failure = update(tmp_path / "missing")
    assert (failure.status, failure.json["success"]) == (400, False)
    assert update(tmp_path, flush_cache=False).json["param"] == "flush_cache"
    assert server.fetch("/model_info").json["weight_version"] == "default"
    running = begin(server, text="a")
    assert update(tmp_path, abort_all_requests=True).json["success"]
    assert server.finish(running).json["meta_info"]["finish_reason"]["type"] == "abort"
    info = server.fetch("/model_info").json
    assert (info["weight_version"], info["model_path"]) == ("2", str(tmp_path))
    assert server.fetch("/generate", {"text": "a"}).json["meta_info"]["weight_version"] == "2"
