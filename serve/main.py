"""The entry point: what has to happen before torch is imported."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from launch.notices import Notices
from launch.process import prepare_process, speak_once
from launch.world import exec_torchrun, read_world
from serve.config import parse_config

if TYPE_CHECKING:
    from serve.startup import BuildRunner


def main(build_runner: BuildRunner | None = None) -> NoReturn:
    """Be one rank of the server that the command line describes, with the given runner if any."""
    world = read_world()
    with speak_once(world):
        config = parse_config()
    if world.torchrun_pid is None and config.tp_size and config.tp_size > 1:
        exec_torchrun(config.tp_size)
    prepare_process(world, config.log_level)
    notices = Notices(world, config.drain_timeout)
    notices.listen()

    from serve.rank import run_rank
    from serve.runner import build

    run_rank(config, world, notices, build_runner or build.build_runner)
