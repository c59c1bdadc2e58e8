"""Settings of the whole process, and its way out."""

import faulthandler
import gc
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from launch.world import World

API_KEY_VARIABLE = "LOCKSTEP_API_KEY"
STACKS_SIGNAL = signal.SIGUSR2
OUR_PACKAGES = ("serve", "model", "ops", "launch")
MAX_OPEN_FILES = 2**20


def prepare_process(world: World, log_level: str) -> None:
    """Call before importing torch."""
    # torch's C++ warnings, such as those on a closed store, would bury a failure's first cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # On the CPU, oneDNN keeps code for each size of step: by default, close to a gigabyte of it.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    start_logging(world, logging.getLevelNamesMapping()[log_level.upper()])
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, MAX_OPEN_FILES), hard_limit))
    gc.set_threshold(50_000, 20, 100)  # a collection pauses the step loop, and a step allocates


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's teardown, which would wait for threads stuck in collectives."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def start_logging(world: World, level: int) -> None:
    rank = f" rank {world.rank}" if world.size > 1 else ""
    logging.basicConfig(format=f"[%(asctime)s{rank}] %(levelname)s %(message)s", datefmt="%F %T")
    if world.rank > 0 and level == logging.INFO:
        level = logging.WARNING  # followers would only repeat rank 0
    for package in OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)
