"""The model that the flags name: its files, fetched once on each node, and its config."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from launch.store import check_same, connect_store, wait_for_key
from launch.world import World
from model.checkpoint import list_files
from model.config import ModelConfig
from model.config_file import load_model_config
from serve.config import Config
from serve.download import Folders, find_config_folder, find_draft_folder, find_folders, fingerprint


class Source(NamedTuple):
    folders: Folders
    config: ModelConfig


def read_model_config(config: Config, folder: Path) -> ModelConfig:
    return load_model_config(
        folder,
        dtype=config.dtype,
        context_length=config.context_length,
        overrides=config.json_model_override_args,
        trust_remote_code=config.trust_remote_code,
        quantization=config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        ep_size=config.ep_size,
        is_invariant=config.enable_deterministic_inference,
    )


def open_source(config: Config, world: World) -> Source:
    """The config comes first, so that a model which cannot be served costs no long download."""
    store, may_download = connect_store(world), world.local_rank == 0
    with _first_rank_first(store, world, "config"):
        config_folder = find_config_folder(config, may_download=may_download)
    model_config = read_model_config(config, config_folder)
    with _first_rank_first(store, world, "weights"):
        folders = find_folders(config, may_download=may_download)
        is_drafting = config.speculative_algorithm != "NONE"
        draft = find_draft_folder(config, may_download=may_download) if is_drafting else None
    if world.size > world.local_size:
        for topic, folder in (("model", folders.model), ("draft", draft)):
            paths = _list_model_files(config, folder) if folder else []
            check_same(store, world.rank, topic, fingerprint(paths))
    return Source(folders, model_config)


def list_weight_files(config: Config, folder: Path) -> list[Path]:
    """Those that exist: the loader reports any that do not."""
    paths = [] if config.load_format == "dummy" else list_files(folder)
    return [path for path in paths if path.exists()]


def _list_model_files(config: Config, folder: Path) -> list[Path]:
    return [*folder.glob("config.json"), *list_weight_files(config, folder)]


@contextmanager
def _first_rank_first(store: dist.Store, world: World, topic: str) -> Iterator[None]:
    """A node's other ranks enter the block once its first has downloaded what the block needs."""
    key = f"downloaded/{topic}/{world.local_ranks[0]}"
    if world.local_rank > 0:
        wait_for_key(store, key)
    yield
    store.set(key, "")
