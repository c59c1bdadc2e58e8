"""Divides a device's memory between the KV pool and the work of the largest step."""

import logging
from typing import NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import replace

from launch.memory import free_host_bytes
from model.build import build_model, count_activations, start_weights
from model.config import ModelConfig
from model.errors import ModelError
from model.sharding import Shard
from ops.attention.interface import Geometry
from ops.attention.work import max_parts
from serve.config import Config
from serve.plan import Capacity
from serve.runner.drafters.interface import Recipe
from serve.runner.graphs import DEFAULT_SIZES
from serve.runner.logprobs import ROWS_AT_ONCE

GIB = 2**30
LARGE_GPU_BYTES = 60 * GIB
GPU_SLACK_BYTES = 2 * GIB  # for libraries' workspaces, graphs and fragmentation
CPU_POOL_BYTES = 4 * GIB  # by default, for all ranks together
MORE = {"cuda": "use more GPUs", "cpu": "give the server more memory"}
SMALLER = "choose a smaller or quantized model"

log = logging.getLogger(__name__)


class Defaults(NamedTuple):
    num_rows: int
    max_chunk: int


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def check_host_has_room(model: ModelConfig, shard: Shard, host_bytes: int) -> None:
    """Under `ulimit -v`, even reserving the weights could make another thread abort."""
    weights = start_weights(model, torch.device("meta"))
    build_model(weights, model, shard)
    if weights.num_bytes >= host_bytes:
        raise ModelError(
            f"the model does not fit: a rank's weights take {weights.num_bytes / GIB:.1f} GiB, and "
            f"{host_bytes / GIB:.1f} are free; {MORE['cpu']}, or {SMALLER}"
        )


def explain_exhaustion(device: torch.device, device_bytes: int) -> ModelError:
    return ModelError(
        f"the model does not fit in the {device_bytes / GIB:.1f} GiB free on {device}; "
        f"{MORE[device.type]}, or lower --mem-fraction-static if the weights alone fit"
    )


def choose_capacity(
    config: Config,
    model: ModelConfig,
    geometry: Geometry,
    recipe: Recipe,
    shard: Shard,
    device: torch.device,
    weight_bytes: int,
    device_bytes: int,
) -> Capacity:
    """The same on every rank: what the fullest can hold. `device_bytes` were free at first."""

    def least(count: float) -> int:
        return int(shard.all_reduce(torch.tensor(int(count), device=device), dist.ReduceOp.MIN))

    defaults = _choose_defaults(device, least(device_bytes))
    chunk = config.chunked_prefill_size or defaults.max_chunk
    max_length = min(model.max_length, config.max_total_tokens or model.max_length)
    wanted = Capacity(
        num_rows=config.max_running_requests or defaults.num_rows,
        num_pages=0,
        page_size=config.page_size,
        max_length=max_length,
        max_chunk=max_length if chunk < 0 else chunk,
        max_width=recipe.shape.width,
        max_depth=recipe.shape.depth,
    )
    if device.type != "cuda":
        device_bytes //= shard.size
    working_bytes = _estimate_working_bytes(wanted, model, geometry, shard, device)
    if recipe.token_bytes:  # a draft model has logits too
        working_bytes += recipe.token_bytes * wanted.max_step_tokens
        working_bytes += 8 * wanted.max_drafts * model.vocab_size
    pool_bytes = _choose_pool_bytes(
        config, device, shard, device_bytes, weight_bytes, working_bytes
    )
    slot_bytes = model.num_layers * geometry.slot_bytes + 4 + recipe.page_bytes / config.page_size
    num_slots = least(pool_bytes // slot_bytes)
    if config.max_total_tokens and config.max_total_tokens > num_slots > 0:
        log.warning("--max-total-tokens is more than fits; the KV pool has %d tokens", num_slots)
    # Slots are numbered in int32.
    num_pages = min(num_slots, config.max_total_tokens or num_slots, 2**30) // config.page_size
    if config.max_total_tokens and config.max_total_tokens < config.page_size:
        raise ModelError(f"--max-total-tokens must be at least --page-size, {config.page_size}")
    if num_pages < 1:
        raise _explain_shortage(device, device_bytes, weight_bytes, working_bytes)
    num_slots = num_pages * config.page_size
    return replace(
        wanted,
        num_rows=min(wanted.num_rows, num_pages),
        num_pages=num_pages,
        max_length=min(wanted.max_length, num_slots),
        max_chunk=min(wanted.max_chunk, num_slots),
    )


def _explain_shortage(
    device: torch.device, device_bytes: int, weight_bytes: int, working_bytes: int
) -> ModelError:
    more = MORE[device.type]
    if weight_bytes >= device_bytes:
        remedy = f"{more}, or {SMALLER}"
    elif weight_bytes + working_bytes >= device_bytes:
        remedy = f"{more}, or lower --max-running-requests or --chunked-prefill-size"
    else:
        remedy = f"{more}, or raise --mem-fraction-static if it is set"
    return ModelError(
        f"the model does not fit: of the {device_bytes / GIB:.1f} GiB free for a rank, its weights "
        f"take {weight_bytes / GIB:.1f} and its steps {working_bytes / GIB:.1f}, which leaves no "
        f"KV pool; {remedy}"
    )


def _choose_defaults(device: torch.device, device_bytes: int) -> Defaults:
    if device.type != "cuda":
        return Defaults(num_rows=128, max_chunk=512)
    return Defaults(2048, 8192) if device_bytes >= LARGE_GPU_BYTES else Defaults(256, 4096)


def _choose_pool_bytes(
    config: Config,
    device: torch.device,
    shard: Shard,
    device_bytes: int,
    weight_bytes: int,
    working_bytes: int,
) -> float:
    most = device_bytes - weight_bytes - working_bytes
    if config.mem_fraction_static:
        asked = config.mem_fraction_static * device_bytes - weight_bytes
        if asked > most > 0:
            log.warning(
                "--mem-fraction-static leaves too little for the largest step; using %.2f",
                1 - working_bytes / device_bytes,
            )
        return min(asked, most)
    if device.type == "cuda" or config.max_total_tokens:
        return most
    return min(most / 2, CPU_POOL_BYTES / shard.size)


def _estimate_working_bytes(
    capacity: Capacity, model: ModelConfig, geometry: Geometry, shard: Shard, device: torch.device
) -> int:
    """An upper bound on all but the weights and the pool. Start-up runs the largest step too."""
    query_size = geometry.num_heads * geometry.head_dim
    token_size = count_activations(model, geometry, shard)
    num_tokens = capacity.max_step_tokens
    if device.type == "cuda":  # graphs have memory of their own
        num_tokens += min(num_tokens, DEFAULT_SIZES[-1])
    activations = num_tokens * token_size * model.dtype.itemsize
    activations += max_parts(num_tokens) * query_size * geometry.part_dtype.itemsize
    # The logits, a copy for logprobs, and what several ranks gather or Transformers' head makes.
    num_copies = 4 if shard.size > 1 or model.is_generic else 2
    logits = num_copies * max(capacity.max_nodes, ROWS_AT_ONCE) * model.vocab_size
    page_table = capacity.num_rows * capacity.max_length // capacity.page_size
    slack = GPU_SLACK_BYTES if device.type == "cuda" else 0
    return activations + 4 * (logits + page_table) + slack
