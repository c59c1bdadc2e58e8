"""Replacing the weights of a model that is serving. Their addresses stay, so graphs still hold."""

import logging
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

import torch
from torch.distributed import ReduceOp

from model.checkpoint import Checkpoint
from model.config import ModelConfig, check_tie
from model.errors import ModelError
from model.sharding import Shard
from model.weights import Weights

log = logging.getLogger(__name__)

UNBOUND_FIELDS = ("dtype", "source")  # in which a new checkpoint may differ


def reload_weights(
    weights: Weights,
    model: ModelConfig,
    read_config: Callable[[Path], ModelConfig],
    shard: Shard,
    folder: Path,
) -> str | None:
    """Every rank calls this. If any finds fault with the folder, none loads it."""
    failure = None
    try:
        checkpoint = Checkpoint(folder)
        _check_same_model(model, check_tie(read_config(folder), checkpoint))
        weights.check(checkpoint)
    except (ModelError, OSError) as error:
        failure = str(error)
    has_failed = torch.tensor(int(failure is not None), device=weights.device)
    if shard.all_reduce(has_failed, ReduceOp.MAX):
        return failure or f"another rank cannot read {folder}; it must be there on every node"
    weights.load(checkpoint, shows_progress=False)
    log.info("Loaded new weights from %r", str(folder))
    return None


def _check_same_model(old: ModelConfig, new: ModelConfig) -> None:
    names = [field.name for field in fields(old) if field.name not in UNBOUND_FIELDS]
    differing = [name for name in names if getattr(old, name) != getattr(new, name)]
    if getattr(old.source, "rope_parameters", None) != getattr(new.source, "rope_parameters", None):
        differing.append("rope_parameters")
    if differing:
        raise ModelError(f"it is another model: its {', '.join(differing)} must stay the same")
