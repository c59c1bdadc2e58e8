"""Replacing the weights of a model that is serving. Their addresses stay, so graphs still hold."""

import logging
import re
from pathlib import Path

import torch
from torch.distributed import ReduceOp

from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.errors import ModelError
from model.sharding import Shard
from model.stored import fit_to_checkpoint
from model.weights import Weights
from serve.config import Config
from serve.source import read_model_config

log = logging.getLogger(__name__)

# The fields of its config in which a fine-tune may differ, since no step depends on them.
FREE_FIELDS = re.compile(
    r"source|dtype|use_cache|auto_map|initializer_range|output_.*|_.*"
    r"|.*(token_id|version|dropout|pdrop|loss_coef)"
)


def reload_weights(
    config: Config, model: ModelConfig, weights: Weights, shard: Shard, folder: Path
) -> str | None:
    """Every rank calls this. If any finds fault with the folder, none loads it."""
    failure = None
    try:
        checkpoint = Checkpoint(folder, config.load_format)
        _check_same_model(model, fit_to_checkpoint(read_model_config(config, folder), checkpoint))
        weights.check(checkpoint)
        checkpoint.check_finite(shard.rank, shard.size)
    except Exception as error:  # whatever the files hold, the old weights go on serving
        failure = str(error) if isinstance(error, ModelError) else f"cannot use {folder}: {error!r}"
        log.warning("Keeping the old weights: %r", failure)
    has_failed = torch.tensor(int(failure is not None), device=weights.device)
    if shard.all_reduce(has_failed, ReduceOp.MAX):
        return failure or f"another rank cannot use {folder}; its log gives the cause"
    weights.load(checkpoint, shows_progress=False)
    shard.all_reduce(has_failed).item()  # once the client has its reply, it may change the files
    log.info("Loaded new weights from %r", str(folder))
    return None


def _check_same_model(old: ModelConfig, new: ModelConfig) -> None:
    before, after = (config.source.to_dict() | vars(config) for config in (old, new))
    names = [name for name in before.keys() & after.keys() if not FREE_FIELDS.fullmatch(name)]
    if differing := sorted(name for name in names if before[name] != after[name]):
        raise ModelError(f"it is another model: its {', '.join(differing)} must stay the same")
