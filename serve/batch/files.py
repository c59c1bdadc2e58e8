"""A job's two files, checked against each other."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from launch.errors import LaunchError
from serve.batch.requests import RequestFile
from serve.batch.results import Origin, ResultFile
from serve.config import Config

DIGEST_CHARS = 12


class BatchFiles(NamedTuple):
    requests: RequestFile
    results: ResultFile

    @property
    def num_missing(self) -> int:
        return self.requests.num_lines - self.results.num_results

    def close(self) -> None:
        self.requests.close()
        self.results.close()


def open_files(config: Config) -> BatchFiles:
    """Blocks while it reads both files through."""
    assert config.batch_input and config.batch_output
    with ExitStack() as undo:
        with explain_os_errors(f"read --batch-input {config.batch_input}"):
            requests = RequestFile(Path(config.batch_input).expanduser(), config.batch_shard)
        undo.callback(requests.close)
        shard = "{}of{}".format(*config.batch_shard)
        origin = Origin(requests.digest[:DIGEST_CHARS], _digest_model(config), shard)
        with explain_os_errors(f"write --batch-output {config.batch_output}"):
            path = Path(config.batch_output).expanduser()
            results = ResultFile(path, origin, requests.last_number)
        undo.pop_all()
    return BatchFiles(requests, results)


@contextmanager
def explain_os_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(f"cannot {action}: {error.strerror}") from error


def _digest_model(config: Config) -> str:
    names = (config.model_path, config.tokenizer_path or config.model_path)
    sources = [str(Path(name).resolve()) if Path(name).is_dir() else name for name in names]
    is_dummy = config.load_format == "dummy"
    model = [*sources, config.revision or "main", is_dummy, config.json_model_override_args]
    return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()[:DIGEST_CHARS]
