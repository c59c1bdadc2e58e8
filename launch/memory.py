"""How much of the host's memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Layout(NamedTuple):
    """The names that one version of cgroups gives to its memory accounts."""

    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # in memory.stat: part of the usage, but given up on demand


V2 = Layout("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
V1 = Layout(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least that the machine or any cgroup around us, a job's or a container's, has left."""
    amounts = [psutil.virtual_memory().available]
    for folder, layout in _list_cgroups(root):
        with suppress(OSError, ValueError):  # no limit here: no such file, or one that says "max"
            amounts.append(_read_free_bytes(folder, layout))
    return max(min(amounts), 0)


def _list_cgroups(root: Path) -> Iterator[tuple[Path, Layout]]:
    """Ours and its ancestors. A container may see only the top folder, which is then its own."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                layout, own = V1 if controllers else V2, Path(name.lstrip("/"))
                yield from ((root / layout.mount / path, layout) for path in (own, *own.parents))


def _read_free_bytes(folder: Path, layout: Layout) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (layout.limit, layout.usage))
    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return limit - usage + sum(int(counts.get(name, 0)) for name in layout.file_cache)
