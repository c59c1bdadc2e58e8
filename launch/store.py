"""torchrun's key-value store. It has no authentication, so it gets no secrets and no pickles."""

import json
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from launch.errors import LaunchError
from launch.world import World

LONGEST_WAIT = timedelta(days=20)  # its milliseconds must fit in 32 bits
CONNECT_TIMEOUT = timedelta(seconds=60)  # the store is up before any rank starts


def connect_store(world: World) -> dist.Store:
    """A new client. One that waits is locked, so each thread that waits needs its own."""
    if world.size == 1:
        return dist.HashStore()
    client, _, _ = next(dist.rendezvous("env://", timeout=CONNECT_TIMEOUT))
    client.set_timeout(LONGEST_WAIT)
    return dist.PrefixStore(f"lockstep/{world.num_restarts}", client)  # keys outlive a restart


def wait_for_key(store: dist.Store, key: str) -> None:
    """Sleep until the key is set, however long that takes."""
    while True:
        with suppress(dist.DistStoreError):
            return store.wait([key], LONGEST_WAIT)


def check_same(store: dist.Store, rank: int, topic: str, facts: dict[str, object]) -> None:
    """Raise on a follower whose facts are not those of rank 0."""
    if rank == 0:
        store.set(topic, json.dumps(facts))
    ours, theirs = json.loads(json.dumps(facts)), json.loads(store.get(topic))
    differences = [
        f"{name} is {ours.get(name)} here and {theirs.get(name)} on rank 0"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    ]
    if differences:
        raise LaunchError(f"every node needs the same {topic}, but {'; '.join(differences[:5])}")
