"""The communicators between the ranks."""

import logging
import time
from itertools import permutations
from typing import NamedTuple

import torch
import torch.distributed as dist

from launch.errors import LaunchError
from launch.store import LONGEST_WAIT
from launch.world import World

logger = logging.getLogger(__name__)

PROBE_BYTES = 64 * 1024
NUM_PROBES = 10


class Groups(NamedTuple):
    """Both are None for a single rank."""

    compute: dist.ProcessGroup | None = None
    plans: dist.ProcessGroup | None = None
    lacks_peer_access: bool = False


def join_groups(world: World, device: torch.device, store: dist.Store) -> Groups:
    """Connect the ranks and use each communicator once, since NCCL allocates on first use.

    The groups never time out: ranks may finish loading an hour apart, and the watchdog can tell
    which rank is at fault where a collective cannot.
    """
    if world.size == 1:
        return Groups()
    is_cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        store=store,
        rank=world.rank,
        world_size=world.size,
        timeout=LONGEST_WAIT,
        device_id=device if is_cuda else None,
    )
    compute, plans = dist.group.WORLD, dist.new_group(timeout=LONGEST_WAIT)
    assert isinstance(plans, dist.ProcessGroup)
    for group in (compute, plans):
        dist.broadcast(torch.zeros(PROBE_BYTES // 4, device=device), src=0, group=group)
    _all_reduce(world, device, 1)
    start = time.perf_counter()
    _all_reduce(world, device, NUM_PROBES)
    elapsed_us = (time.perf_counter() - start) / NUM_PROBES * 1e6
    lacks_peer_access = is_cuda and not _has_peer_access(world, device)
    logger.info(
        "%d ranks joined over %s; an all-reduce of %d KiB takes %.0f µs",
        *(world.size, _transport(world, is_cuda, lacks_peer_access)),
        *(PROBE_BYTES // 1024, elapsed_us),
    )
    return Groups(compute, plans, lacks_peer_access)


def _all_reduce(world: World, device: torch.device, num_times: int) -> None:
    ones = torch.ones(num_times, PROBE_BYTES // 4, device=device)
    for row in ones:
        dist.all_reduce(row)
    if not (ones == world.size).all():
        raise LaunchError(
            "an all-reduce gave a wrong sum, so the link between the ranks corrupts data. "
            "Try NCCL_P2P_DISABLE=1, and check the machine's IOMMU and ACS settings"
        )


def _has_peer_access(world: World, device: torch.device) -> bool:
    first = device.index - world.local_rank
    pairs = permutations(range(first, first + world.local_size), 2)
    return all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)


def _transport(world: World, is_cuda: bool, lacks_peer_access: bool) -> str:
    if not is_cuda:
        return "gloo (TCP)"
    if world.local_size < world.size:
        return "NCCL (the network)"
    return "NCCL (host memory)" if lacks_peer_access else "NCCL (GPU to GPU)"
