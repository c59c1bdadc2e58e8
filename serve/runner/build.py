"""From a model's folder to a runner that is ready to serve."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from model.build import Model, build_model, find_geometry, start_weights
from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.sharding import Shard
from model.stored import fit_to_checkpoint
from model.weights import Weights
from ops.attention.choose import load_chunk_attention
from ops.attention.interface import ChunkAttention
from serve.config import Config
from serve.runner.costs import measure_costs
from serve.runner.drafters.choose import choose_recipe
from serve.runner.drafters.interface import Recipe
from serve.runner.drafters.setting import Setting
from serve.runner.graphs import choose_graph_sizes
from serve.runner.invariance import check_invariance
from serve.runner.memory import (
    GIB,
    check_host_has_room,
    choose_capacity,
    explain_exhaustion,
    free_bytes,
)
from serve.runner.reload import reload_weights
from serve.runner.runner import Runner
from serve.runner.trials import Trials

log = logging.getLogger(__name__)


def build_runner(
    config: Config,
    model_config: ModelConfig,
    folder: Path,
    device: torch.device,
    shard: Shard,
    choose_recipe: Callable[[Setting], Recipe] = choose_recipe,
) -> Runner:
    """Every rank calls this at the same time."""
    device_bytes, shard = free_bytes(device), replace(shard, is_invariant=model_config.is_invariant)
    try:
        if config.load_format != "dummy":
            model_config = fit_to_checkpoint(model_config, Checkpoint(folder, config.load_format))
        if device.type == "cpu":
            check_host_has_room(model_config, shard, device_bytes)
        weights = start_weights(model_config, device)
        model = build_model(weights, model_config, shard)
        recipe = choose_recipe(Setting(config, model, weights, folder, shard))
        # A chain needs no mask beyond the causal one.
        tree_width = recipe.shape.width if recipe.shape.num_branches > 1 else 1
        geometry = find_geometry(model_config, shard, config.page_size, tree_width)
        graph_sizes = _choose_graph_sizes(config, model, recipe, device)
        # FlashInfer's first build takes minutes of nvcc, so it runs beside the rest.
        background = ThreadPoolExecutor(1, "flashinfer")
        long_chunks = background.submit(load_chunk_attention, geometry, device)
        background.shutdown(wait=False)

        sources = [(folder, weights), *recipe.weights.items()]
        weight_bytes = sum(own.num_bytes for _, own in sources)
        capacity = choose_capacity(
            config, model_config, geometry, recipe, shard, device, weight_bytes, device_bytes
        )
        for path, own in sources:
            _fill(own, path, config, shard)
        reload = partial(reload_weights, config, model_config, weights, shard)
        runner = Runner(model, shard, geometry, capacity, device, recipe, reload)
        _log_capacity(runner, model_config, weight_bytes)
        _warm_up(runner, graph_sizes, long_chunks)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise explain_exhaustion(device, device_bytes) from error
    return runner


def _fill(weights: Weights, folder: Path, config: Config, shard: Shard) -> None:
    if config.load_format == "dummy":
        weights.randomize(seed=shard.rank)
    else:
        checkpoint = Checkpoint(folder, config.load_format)
        weights.load(checkpoint, shard.rank == 0 and log.isEnabledFor(logging.INFO))


@torch.inference_mode()
def _warm_up(
    runner: Runner, graph_sizes: list[int], long_chunks: Future[ChunkAttention | None]
) -> None:
    trials = Trials(runner, graph_sizes)
    log.info("Warming up; on a GPU the first launch compiles kernels for a minute or two")
    trials.compile_kernels()
    log.debug("Compiled the kernels")
    runner.take_long_chunks(long_chunks.result())
    trials.run_largest_step()
    log.debug("Ran the largest step")
    trials.capture_graphs()
    log.debug("Captured and checked the graphs")
    if runner.shard.is_invariant:
        check_invariance(runner, trials.sizes)
    runner.calibrate(measure_costs(runner, trials))
    log.debug("Measured %s", runner.costs)


def _choose_graph_sizes(
    config: Config, model: Model, recipe: Recipe, device: torch.device
) -> list[int]:
    if config.disable_cuda_graph or device.type != "cuda":
        return []
    if not (model.fits_graphs and recipe.fits_graphs):
        log.info("No CUDA graphs: the model's code is the checkpoint's own, or waits for the GPU")
        return []
    return choose_graph_sizes(config.cuda_graph_bs, config.cuda_graph_max_bs, recipe.shape.width)


def _log_capacity(runner: Runner, model: ModelConfig, weight_bytes: int) -> None:
    capacity = runner.capacity
    log.info(
        "Weights: %.1f GiB. Activations: %s. KV pool: %.1f GiB, %d tokens. "
        "Up to %d requests of %d tokens.",
        weight_bytes / GIB, str(model.dtype).removeprefix("torch."), runner.cache.nbytes / GIB,
        capacity.num_pages * capacity.page_size, capacity.num_rows, capacity.max_length,
    )  # fmt: skip
