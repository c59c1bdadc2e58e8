import gzip
import json
from contextlib import closing

import pytest

from launch import slurm
from launch.errors import LaunchError
from serve.config import parse_config
from tests.serve.batch.lines import answered_ids, request, write_requests


def test_a_file_that_is_cut_at_any_byte_keeps_exactly_its_whole_lines(batch):
    ids = write_requests(batch.input, 2)
    batch.run()
    whole = batch.output.read_bytes()
    for size in [*range(80), *range(80, len(whole), 29), len(whole) - 1, len(whole)]:
        batch.output.write_bytes(whole[:size])
        with closing(batch.open()) as files:
            assert files.num_missing == 2 - whole[:size].count(b"\n")
        assert batch.output.read_bytes() == whole[: whole.rfind(b"\n", 0, size) + 1]
    batch.output.write_bytes(whole[:-9] + b"\0" * 9)
    batch.run()
    assert answered_ids(batch.output) == ids


def test_a_finished_job_adds_nothing_even_if_its_input_was_saved_on_windows(batch):
    batch.input.write_text(f"{request('a')}\nbad\n")
    batch.run()
    results = batch.output.read_bytes()
    batch.input.write_text(batch.input.read_text(), encoding="utf-8-sig", newline="\r\n")
    batch.run()
    assert batch.output.read_bytes() == results


@pytest.mark.parametrize(
    ("num_requests", "options", "cause"),
    [
        (3, {}, "a different input"),
        (2, {"model_path": "other/model"}, "a different model"),
        (2, {"load_format": "dummy"}, "a different model"),
        (2, {"batch_shard": (0, 2)}, "a different shard, 0/1"),
    ],
)
def test_another_jobs_results_are_left_alone(batch, num_requests, options, cause):
    write_requests(batch.input, 2)
    batch.run()
    batch.output.write_bytes(results := batch.output.read_bytes()[:-5])
    write_requests(batch.input, num_requests)
    with pytest.raises(LaunchError, match=cause):
        batch.open(**options)
    assert batch.output.read_bytes() == results


@pytest.mark.parametrize(
    "text", ["notes", "notes\n", '{"id":"batch_req_1","error":null}\n', request("a")]
)
def test_a_file_of_something_else_is_left_alone(batch, text):
    write_requests(batch.input, 1)
    batch.output.write_text(text)
    with pytest.raises(LaunchError, match="something other than a result of this job on line 1"):
        batch.open()
    assert batch.output.read_text() == text


def test_a_running_job_keeps_its_file_to_itself(batch):
    write_requests(batch.input, 1)
    with closing(batch.open()), pytest.raises(LaunchError, match="still running"):
        batch.open()


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("batch_input", "missing", "--batch-input .* does not exist"),
        ("batch_input", ".", "--batch-input .* is not a regular file"),
        ("batch_output", "missing/results", "--batch-output .*: No such file or directory"),
        ("batch_output", ".", "--batch-output .* is not a regular file"),
        ("batch_output", "requests.jsonl", "something other than a result"),
    ],
)
def test_a_mistake_in_a_path(batch, tmp_path, option, name, message):
    write_requests(batch.input, 1)
    with pytest.raises(LaunchError, match=message):
        batch.open(**{option: str(tmp_path / name)})


@pytest.mark.parametrize(
    "data",
    [b"", f"[{request('a')}]".encode(), request("a").encode("utf-16"), gzip.compress(b"{}")],
    ids=["empty", "array", "utf-16", "gzip"],
)
def test_a_file_in_another_format_is_refused_whole(batch, data):
    batch.input.write_bytes(data)
    with pytest.raises(LaunchError, match="holds no request"):
        batch.open()
    assert not batch.output.exists()


@pytest.mark.parametrize(
    "line",
    [
        "--batch-input a",
        "--batch-output b",
        "--batch-shard 0/2",
        "--batch-shard 2/2 --batch-input a --batch-output b",
        "--batch-shard 1 --batch-input a --batch-output b",
    ],
)
def test_incomplete_flags_stop_the_launch(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_config(line.split())
    assert "--batch-" in capsys.readouterr().err.partition("error:")[2]


def test_each_slurm_replica_has_its_own_shard_and_output(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    flags = ["--batch-input", "a", "--batch-output", "out/b.jsonl"]
    config = parse_config(slurm._share_batch(flags, 3))
    assert (config.batch_output, config.batch_shard) == ("out/b-3.jsonl", (3, 4))
    with pytest.raises(SystemExit, match="2"):
        slurm._share_batch([*flags, "--batch-shard=0/2"], 3)


def test_results_that_version_0_1_wrote_are_resumed(batch):
    batch.input.write_text('{"custom_id": "a"}\n\n{"custom_id": "b"}\n')
    record = {"id": "batch_req_59110b56540f_eaadd647a4e8_0of1_1", "custom_id": "a", "error": None}
    batch.output.write_text(json.dumps(record) + "\n")
    with closing(batch.open(model_path="owner/model")) as files:
        assert (files.results.num_results, files.num_missing) == (1, 1)
