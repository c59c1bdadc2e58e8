"""How much of the host's memory this process can still take."""

import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from launch.cgroups import list_cgroups


class Layout(NamedTuple):
    """The names that one version of cgroups gives to its memory accounts."""

    limit: str
    usage: str
    file_cache: tuple[str, ...]  # in memory.stat: part of the usage, but given up on demand


LAYOUTS = {
    1: Layout(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    2: Layout("memory.max", "memory.current", ("active_file", "inactive_file")),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least that the machine, `ulimit -v` or any cgroup around us has left."""
    amounts = [psutil.virtual_memory().available]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        amounts.append(address_space - psutil.Process().memory_info().vms)
    for folder, version in list_cgroups("memory", root):
        with suppress(OSError, ValueError):  # no limit here: no such file, or one that says "max"
            amounts.append(_read_free_bytes(folder, LAYOUTS[version]))
    return max(min(amounts), 0)


def _read_free_bytes(folder: Path, layout: Layout) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (layout.limit, layout.usage))
    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return limit - usage + sum(int(counts.get(name, 0)) for name in layout.file_cache)
