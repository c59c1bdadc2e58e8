"""This process's place in the job, as torchrun's environment gives it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

ONE_NODE = ("--standalone", "--local-addr=127.0.0.1")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    num_restarts: int = 0
    torchrun_pid: int | None = None

    @property
    def local_ranks(self) -> range:
        """The ranks on this node."""
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)


def read_world() -> World:
    if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
        return World()
    return World(
        rank=int(os.environ["RANK"]),
        size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        torchrun_pid=os.getppid(),
    )


def torchrun_command(num_ranks: int, rendezvous: Sequence[str] = ONE_NODE) -> list[str]:
    """This Python's torchrun, up to the name of what it is to run."""
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run"]
    return [*torchrun, *rendezvous, f"--nproc-per-node={num_ranks}"]


def escape(arguments: Sequence[str]) -> list[str]:
    """torchrun expands `$$` and `${local_rank}` in what it runs."""
    return [argument.replace("$", "$$") for argument in arguments]


def exec_torchrun(num_ranks: int) -> NoReturn:
    """Become a torchrun that runs this process's command line on each rank."""
    command = ["--no-python", sys.executable, *escape(sys.orig_argv[1:])]
    os.execv(sys.executable, [*torchrun_command(num_ranks), *command])
