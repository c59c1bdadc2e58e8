"""Time loading a checkpoint, beside a plain read of it: python -m tools.loading [server flags]

With --load-format dummy it first writes random weights into the model's folder, if that has none.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from launch.device import choose_device
from launch.errors import LaunchError
from launch.world import World
from model.build import build_model, start_weights
from model.checkpoint import FILE_NAMES, Checkpoint, list_files
from model.config import ModelConfig
from model.errors import ModelError
from model.sharding import Shard
from model.stored import fit_to_checkpoint
from model.weights import Weights
from serve.config import Config, parse_config
from serve.download import find_folders
from serve.source import read_model_config
from tools.bench.report import format_table

NUM_ROUNDS = 3
READ_BYTES = 2**24


def write_checkpoint(model: ModelConfig, folder: Path) -> None:
    if any(folder.glob("*.safetensors*")) or any(folder.glob("*.bin*")):
        return
    if model.quantization:
        raise ModelError("random weights cannot be written for a quantized model")
    weights = declare_weights(model, torch.device("cpu"))
    tensors = {
        piece.name: torch.empty(piece.shape, dtype=model.dtype).uniform_(-0.02, 0.02)
        for piece in weights.slices
    }
    save_file(tensors, folder / FILE_NAMES[0])


def declare_weights(model: ModelConfig, device: torch.device) -> Weights:
    weights = start_weights(model, device)
    build_model(weights, model, Shard())
    return weights


def read_files(paths: list[Path]) -> None:
    buffer = bytearray(READ_BYTES)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: list[Path]) -> None:
    """From the page cache, which keeps whatever is unwritten or still mapped."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(weights: Weights, folder: Path) -> dict[str, dict[str, float]]:
    """Medians of rounds that take turns, since a disk may have a cache of its own."""
    paths = list_files(folder)

    def load() -> None:
        weights.load(Checkpoint(folder), shows_progress=False)

    cases: dict[str, tuple[Callable[[], None], list[Path]]] = {
        "plain read, from disk": (partial(read_files, paths), paths),
        "load, from disk": (load, paths),
        "load, from the page cache": (load, []),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(NUM_ROUNDS):
        for name, (run, evicted) in cases.items():
            evict(evicted)
            start_s = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start_s)
            print(f"{name}: {times[name][-1]:.2f} s", file=sys.stderr)
    num_gb = sum(path.stat().st_size for path in paths) / 1e9
    return {
        name: {"wall_s": round(median(own), 2), "gb_s": round(num_gb / median(own), 2)}
        for name, own in times.items()
    }


def prepare(config: Config) -> tuple[Weights, Path]:
    if (config.tp_size or 1) > 1:
        raise LaunchError("this times one rank that reads the whole checkpoint; leave out --tp")
    device = choose_device(config.device, World(), config.base_gpu_id)
    folder = find_folders(config, may_download=True).model
    model = read_model_config(config, folder)
    if config.load_format == "dummy":
        if not Path(config.model_path).expanduser().is_dir():  # the Hub's cache must stay true
            raise ModelError("random weights are written only into a folder of your own")
        write_checkpoint(model, folder)
    return declare_weights(fit_to_checkpoint(model, Checkpoint(folder)), device), folder


def main() -> None:
    try:
        print(format_table(measure(*prepare(parse_config()))))
    except (LaunchError, ModelError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
