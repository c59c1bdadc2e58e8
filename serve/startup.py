"""Everything that a rank does between its start and its first step."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from launch.device import choose_device, describe_device
from launch.errors import LaunchError
from launch.groups import Groups, join_groups
from launch.roster import Phase
from launch.store import check_same, connect_store, wait_for_key
from launch.watchdog import Watchdog
from launch.world import World
from model.config import ModelConfig, widen_for_cpu
from model.sharding import Shard
from serve.channel import Channel
from serve.config import OPTIONS, Config, flag_of
from serve.loop import StepRunner
from serve.source import Source, list_weight_files, open_source
from serve.worker import Worker

logger = logging.getLogger(__name__)

BuildRunner = Callable[[Config, ModelConfig, Path, torch.device, Shard], StepRunner]

GPU_OPTIONS = ("base_gpu_id", "cuda_graph_bs", "cuda_graph_max_bs")
NODE_OPTIONS = (  # these may differ between nodes
    *("model_path", "tokenizer_path", "served_model_name", "revision", "download_dir"),
    *("speculative_draft_model_path", "config", "chat_template", "batch_input", "batch_output"),
    *("host", "port", "api_key", "admin_api_key", "allowed_hosts"),
    *("device", "tp_size", "base_gpu_id", "log_level"),
)
ONE_GPU_SHARE = 0.7  # of a GPU's memory: weights below it leave room for a KV pool


class Place(NamedTuple):
    """Where a rank computes, and its links to the others."""

    device: torch.device
    worker: Worker
    groups: Groups


class Stepper(NamedTuple):
    """The arguments that the step loop has on every rank."""

    channel: Channel
    runner: StepRunner
    worker: Worker
    depth: int


async def prepare(config: Config, world: World, watchdog: Watchdog) -> tuple[Place, Source]:
    """Start the device and the groups while the checkpoint downloads."""
    if config.tp_size not in (None, world.size):
        raise LaunchError(
            f"--tp is {config.tp_size}, but torchrun's world size is {world.size}. "
            "Leave --tp out, or make it the product of --nproc-per-node and --nnodes"
        )
    for notice in config.notices:
        logger.info("%s", notice)
    place, source = await asyncio.gather(
        _join(config, world, watchdog),
        asyncio.to_thread(open_source, config, world),
    )
    if config.dtype == "auto" and place.device.type == "cpu":
        source = source._replace(config=widen_for_cpu(source.config))
    return place, source


async def load(
    config: Config, world: World, place: Place, source: Source, build_runner: BuildRunner
) -> Stepper:
    """Build the runner, and wait until every rank has."""
    device, worker, groups = place
    folder, shard = source.folders.model, Shard(world.rank, world.size, groups.compute)
    if groups.lacks_peer_access:
        _suggest_replicas(list_weight_files(config, folder), device)
    runner = await worker.run(partial(build_runner, config, source.config, folder, device, shard))
    store = await asyncio.to_thread(connect_store, world)
    await asyncio.to_thread(_wait_for_all_ranks, store, world)
    depth = 1 if config.disable_overlap_schedule else 2
    return Stepper(Channel(groups.plans, store, device, worker), runner, worker, depth)


async def _join(config: Config, world: World, watchdog: Watchdog) -> Place:
    device = await asyncio.to_thread(choose_device, config.device, world, config.base_gpu_id)
    logger.info("Serving %s on %s", config.model_path, describe_device(device))
    if device.type == "cuda":
        torch.cuda.set_device(device)  # quick launches are made from the loop's own thread
    elif unused := [name for name in GPU_OPTIONS if getattr(config, name)]:
        logger.info("Without a GPU these have no effect: %s", ", ".join(map(flag_of, unused)))
    store = await asyncio.to_thread(connect_store, world)
    shared = [option.name for option in OPTIONS if option.name not in NODE_OPTIONS]
    flags = {flag_of(name): getattr(config, name) for name in shared} | {"--device": device.type}
    worker = Worker(device)
    await worker.run(partial(check_same, store, world.rank, "flags", flags))
    groups = await worker.run(partial(join_groups, world, device, store))
    watchdog.phase = Phase.LOADING
    return Place(device, worker, groups)


def _wait_for_all_ranks(store: dist.Store, world: World) -> None:
    if store.add("num_loaded", 1) == world.size:
        store.set("loaded", "")
    wait_for_key(store, "loaded")


def _suggest_replicas(weights: list[Path], device: torch.device) -> None:
    num_bytes = sum(path.stat().st_size for path in weights)
    if 0 < num_bytes < ONE_GPU_SHARE * torch.cuda.get_device_properties(device).total_memory:
        logger.info(
            "These GPUs have no peer access and the model fits on one. One server per GPU "
            "(--base-gpu-id and --port) will be faster than splitting it"
        )
