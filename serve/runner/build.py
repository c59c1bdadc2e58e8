"""From a model's folder to a runner that is ready to serve."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from model.build import build_model, find_geometry, start_weights
from model.checkpoint import Checkpoint
from model.config import ModelConfig, check_tie
from model.errors import ModelError
from model.sharding import Shard
from model.weights import Weights
from ops.attention.choose import choose_attention, load_chunk_attention
from ops.attention.interface import Geometry
from ops.tables import MAX_TREE_WIDTH
from serve.config import Config
from serve.runner.drafter import Drafter
from serve.runner.graphs import choose_graph_sizes
from serve.runner.memory import GIB, choose_capacity, free_bytes
from serve.runner.runner import Runner
from serve.runner.table import RequestTable
from serve.runner.warmup import Trials

log = logging.getLogger(__name__)


def build_runner(
    config: Config,
    model_config: ModelConfig,
    folder: Path,
    device: torch.device,
    shard: Shard,
    drafter: Drafter | None = None,
) -> Runner:
    """Every rank calls this at the same time."""
    checkpoint = None if config.load_format == "dummy" else Checkpoint(folder)
    model_config = check_tie(model_config, checkpoint) if checkpoint else model_config
    geometry = _find_geometry(config, model_config, shard, drafter)
    device_bytes = free_bytes(device)
    try:
        # FlashInfer's first build takes minutes of nvcc, so it runs beside the rest.
        background = ThreadPoolExecutor(1, "flashinfer")
        long_chunks = background.submit(load_chunk_attention, geometry, device)
        background.shutdown(wait=False)
        weights = start_weights(model_config, device)
        model = build_model(weights, model_config, shard)
        capacity = choose_capacity(
            config, model_config, geometry, shard, device, weights.num_bytes, device_bytes
        )
        if checkpoint:
            weights.load(checkpoint, shard.rank == 0 and log.isEnabledFor(logging.INFO))
        else:
            weights.randomize(seed=shard.rank)
        table = RequestTable(capacity, device)
        attention = choose_attention(geometry, table.rows.pages)
        runner = Runner(model, shard, geometry, capacity, table, attention, drafter)
        _log_capacity(runner, model_config, weights)
        with torch.inference_mode():
            trials = Trials(runner, _choose_graph_sizes(config, geometry, device))
            log.info("Warming up; on a GPU the first launch compiles kernels for a minute or two")
            trials.compile_kernels()
            log.debug("Compiled the kernels")
            runner.long_chunks = long_chunks.result()
            trials.run_largest_step()
            log.debug("Ran the largest step")
            trials.capture_graphs()
            log.debug("Captured and checked the graphs")
            runner.costs = trials.measure_costs()
            log.debug("Measured %s", runner.costs)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"the model does not fit in the {device_bytes / GIB:.1f} GiB free on {device}; use "
            "more GPUs, or lower --mem-fraction-static if the weights alone fit"
        ) from error
    return runner


def _find_geometry(
    config: Config, model: ModelConfig, shard: Shard, drafter: Drafter | None
) -> Geometry:
    max_width = drafter.max_width if drafter else 1
    # A window is measured in keys, which inside a tree are not positions.
    assert max_width <= min([MAX_TREE_WIDTH, *filter(None, model.windows)])
    return find_geometry(model, shard, config.page_size, max_width)


def _choose_graph_sizes(config: Config, geometry: Geometry, device: torch.device) -> list[int]:
    if config.disable_cuda_graph or device.type != "cuda":
        return []
    return choose_graph_sizes(config.cuda_graph_bs, config.cuda_graph_max_bs, geometry.max_width)


def _log_capacity(runner: Runner, model: ModelConfig, weights: Weights) -> None:
    capacity = runner.capacity
    log.info(
        "Weights: %.1f GiB of %s. KV pool: %.1f GiB, %d tokens. Up to %d requests of %d tokens.",
        weights.num_bytes / GIB, str(model.dtype).removeprefix("torch."), runner.cache.nbytes / GIB,
        capacity.num_pages * capacity.page_size, capacity.num_rows, capacity.max_length,
    )  # fmt: skip
