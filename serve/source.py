"""The model that the flags name: its files, fetched once on each node, and its config."""

from pathlib import Path
from typing import NamedTuple

from launch.store import check_same, connect_store, wait_for_key
from launch.world import World
from model.checkpoint import list_files
from model.config import ModelConfig, load_model_config
from serve.config import Config
from serve.download import Folders, find_draft_folder, find_folders, fingerprint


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
    )


def open_source(config: Config, world: World) -> Source:
    store = connect_store(world)
    downloaded = f"downloaded/{world.local_ranks[0]}"
    if world.local_rank > 0:
        wait_for_key(store, downloaded)
    folders = find_folders(config, may_download=world.local_rank == 0)
    if config.speculative_algorithm != "NONE":
        find_draft_folder(config, may_download=world.local_rank == 0)
    store.set(downloaded, "")
    model_config = read_model_config(config, folders.model)
    if world.size > world.local_size:
        paths = [folders.model / "config.json", *list_weight_files(config, folders.model)]
        check_same(store, world.rank, "model", fingerprint(paths))
    return Source(folders, model_config)


def list_weight_files(config: Config, folder: Path) -> list[Path]:
    """Those that exist: the loader reports any that do not."""
    paths = [] if config.load_format == "dummy" else list_files(folder)
    return [path for path in paths if path.exists()]
