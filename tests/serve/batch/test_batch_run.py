import json

import pytest

from launch.errors import LaunchError
from serve.batch.results import ResultFile
from serve.grammar.lark import GrammarError
from serve.request import Finish, Unavailable
from tests.serve.batch.lines import answered_ids, read_results, request, write_requests


def test_each_route_answers_in_openais_batch_format(batch):
    messages = [{"role": "user", "content": "Hello"}]
    lines = [request("text", n=20), request("empty", max_tokens=0)]
    lines += [
        request(url, url, messages=messages) for url in ("/v1/chat/completions", "/v1/messages")
    ]
    responses = {"url": "/v1/responses", "body": {"input": "Hello", "max_output_tokens": 16}}
    lines.append(json.dumps({"custom_id": "responses"} | responses))
    batch.input.write_text("\n".join(lines))
    batch.run()
    results = {result["custom_id"]: result for result in read_results(batch.output)}
    for result in results.values():
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
    bodies = {name: result["response"]["body"] for name, result in results.items()}
    assert bodies["text"]["usage"]["completion_tokens"] == 60
    assert bodies["empty"]["choices"][0]["text"] == ""
    assert bodies["/v1/chat/completions"]["choices"][0]["message"]["content"]
    assert bodies["/v1/messages"]["usage"]["output_tokens"] == 3
    assert bodies["responses"]["usage"]["output_tokens"] == 16


@pytest.mark.parametrize(
    ("line", "custom_id", "code", "words"),
    [
        ('{"custom_id": "x", ', None, "invalid_json_line", "truncated"),
        ('{"custom_id": "\udcff"}', None, "invalid_json_line", ""),
        ('{"body": ' + "[" * 100_000, None, "invalid_json_line", ""),
        ("[1]", None, "invalid_request", "object"),
        (request(7), None, "invalid_request", "custom_id"),
        (
            request("first"),
            None,
            "duplicate_custom_id",
            "'first' is already the custom_id of line 1",
        ),
        (request("x", method="GET"), "x", "invalid_request", "method: must be POST"),
        (request("x", url=["/v1/embeddings"]), "x", "invalid_request", "/v1/completions"),
        (
            '{"custom_id": "x", "url": "/v1/completions"}',
            "x",
            "invalid_request",
            "body: is required",
        ),
        (request("x", stream=True), "x", "invalid_request", "stream"),
        (request("x", max_tokens=9999), "x", "invalid_request", "context length"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_line_gets_an_error_that_names_it(batch, line, custom_id, code, words):
    text = f"{request('first')}\n\n{line}\n{request('last')}\n"
    batch.input.write_text(text, errors="surrogateescape")
    batch.run()
    results = read_results(batch.output)
    (bad,) = [result for result in results if result["error"]]
    assert (len(results), bad["custom_id"], bad["response"]) == (3, custom_id, None)
    assert (bad["error"]["code"], bad["error"]["line"]) == (code, 3)
    assert bad["error"]["message"].startswith("line 3: ") and words in bad["error"]["message"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(batch, newline):
    unescaped = json.dumps(json.loads(request("é\u2028")), ensure_ascii=False)
    lines = [f"\ufeff{request('a')}", "", " \t", f"\ufeff{request('b')} ", unescaped]
    batch.input.write_bytes(newline.join(lines).encode())
    batch.run()
    assert answered_ids(batch.output) == ["a", "b", "é\u2028"]


def test_shards_divide_the_requests_and_see_each_others_ids(batch, tmp_path):
    batch.input.write_text("\n\n".join(map(request, "abcda")))
    outputs = [tmp_path / f"results-{shard}" for shard in range(6)]
    for shard, output in enumerate(outputs):
        batch.run(batch_shard=(shard, 6), batch_output=str(output))
    ids = [[result["custom_id"] for result in read_results(output)] for output in outputs]
    assert ids == [["a"], ["b"], ["c"], ["d"], [None], []]


@pytest.mark.parametrize(("max_queued_requests", "most"), [(None, 8), (1, 5)])
def test_the_engine_is_kept_full_and_no_fuller(batch, max_queued_requests, most):
    ids, loads = write_requests(batch.input, 20, max_tokens=300), []

    def note_load(engine):
        loads.append(engine.scheduler.num_running + engine.scheduler.num_waiting)

    batch.run(note_load, max_queued_requests)
    assert answered_ids(batch.output) == ids
    assert max(loads) <= most
    assert max_queued_requests or max(loads) == most


@pytest.mark.parametrize("reason", ["unavailable", "error", "abort"])
def test_lines_that_were_cut_short_are_left_for_the_next_run(batch, reason):
    ids, cut = write_requests(batch.input, 40), []

    def cut_short(engine):
        if not cut and batch.output.stat().st_size and engine.is_busy:
            cut.append(True)
            engine.is_stopping = reason == "unavailable"
            engine.fail_all(Finish(reason, "cut"))

    with pytest.raises(LaunchError, match=r"unfinished: \d+ of 40 lines"):
        batch.run(cut_short)
    assert 0 < len(answered_ids(batch.output)) < 40
    batch.run()
    assert answered_ids(batch.output) == ids


def test_a_line_that_proves_bad_as_it_runs_gets_its_error(batch, monkeypatch):
    def outgrow(*_):
        raise GrammarError("is too complex")

    monkeypatch.setattr("serve.grammar.stop_patterns.PatternScanner.feed", outgrow)
    write_requests(batch.input, 1, stop_regex="a")
    batch.run()
    (result,) = read_results(batch.output)
    assert (result["error"]["code"], result["error"]["param"]) == ("invalid_request", "stop_regex")


def test_lines_that_meet_a_busy_compiler_are_left_for_the_next_run(batch, monkeypatch):
    def refuse(*_):
        raise Unavailable("too many grammars are being compiled")

    ids = write_requests(batch.input, 40, stop_regex="never")
    batch.input.write_text(batch.input.read_text() + request("z"))
    with monkeypatch.context() as patch, pytest.raises(LaunchError, match="40 of 41 lines"):
        patch.setattr("serve.grammar.stop_patterns.compile_grammar", refuse)
        batch.run()
    batch.run()
    assert answered_ids(batch.output) == [*ids, "z"]


def test_an_input_that_changes_stops_the_job(batch):
    write_requests(batch.input, 200)
    with pytest.raises(LaunchError, match="was changed while the job ran"):
        batch.run(lambda engine: batch.input.write_text(request("other")))
    assert "other" not in answered_ids(batch.output)


def test_a_full_disk_stops_the_job(batch, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    write_requests(batch.input, 100)
    monkeypatch.setattr(ResultFile, "append", refuse)
    with pytest.raises(LaunchError, match="cannot write the batch's results: No space"):
        batch.run()
