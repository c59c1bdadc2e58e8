"""The memory of the ranks, on the host and on their GPUs, over time."""

import subprocess
from collections import defaultdict
from contextlib import suppress
from statistics import median

import psutil

GPU_QUERY = ("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")


class MemoryLog:
    def __init__(self, launcher_pid: int | None, has_gpu: bool) -> None:
        self._ranks = _find_ranks(launcher_pid) if launcher_pid else {}
        self._has_gpu = has_gpu
        self._series_mib: dict[str, list[float]] = defaultdict(list)

    def sample(self) -> dict[str, float]:
        """Note and return each holder's MiB. A rank that has died is left out."""
        sizes = {}
        for name, process in self._ranks.items():
            with suppress(psutil.NoSuchProcess):
                sizes[name] = process.memory_info().rss / 2**20
        if self._has_gpu:
            names = {process.pid: name for name, process in self._ranks.items()}
            for line in subprocess.check_output(GPU_QUERY, text=True).splitlines():
                pid, mib = line.split(",")
                if int(pid) in names:  # others may share the card
                    sizes[f"{names[int(pid)]} GPU"] = float(mib)
        for name, size in sizes.items():
            self._series_mib[name].append(size)
        return sizes

    def growth_mib(self) -> dict[str, float]:
        return {name: measure_growth(series) for name, series in self._series_mib.items()}


def measure_growth(series: list[float]) -> float:
    """From the median of the second quarter to that of the last. The first is the warm-up."""
    quarter = len(series) // 4
    return median(series[-quarter:]) - median(series[quarter : 2 * quarter]) if quarter else 0.0


def _find_ranks(launcher_pid: int) -> dict[str, psutil.Process]:
    launcher = psutil.Process(launcher_pid)
    ranks: dict[str, psutil.Process] = {}
    for process in launcher.children(recursive=True):  # parents come before their children
        if rank := process.environ().get("RANK"):
            ranks.setdefault(f"rank {rank}", process)
    return dict(sorted(ranks.items())) or {"rank 0": launcher}
