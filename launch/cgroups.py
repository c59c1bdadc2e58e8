"""The limits that a job or a container puts on this process, in either version of cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def list_cgroups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and version of ours and its ancestors. A container may see only the top one."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, own = 1 if controllers else 2, Path(name.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controller if version == 1 else "")
                yield from ((mount / path, version) for path in (own, *own.parents))


def read_cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' time this process may take."""
    quotas = [math.inf]
    for folder, version in list_cgroups("cpu", root):
        with suppress(OSError, ValueError):  # no limit here: no such file, or one that says "max"
            text = "".join((folder / name).read_text() for name in QUOTA_FILES[version])
            quota_us, period_us = map(int, text.split())
            quotas.append(quota_us / period_us if quota_us > 0 else math.inf)
    return min(quotas)
