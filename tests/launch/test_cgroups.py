import math
import resource
from types import SimpleNamespace

import psutil
import pytest

from launch.cgroups import read_cpu_quota
from launch.memory import free_host_bytes

MACHINE = 1000
V1_NO_LIMIT = 2**63 - 4096


def v2(folder, limit, usage, cache=0):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": usage,
        f"{folder}/memory.stat": f"shmem 7\nactive_file {cache}\ninactive_file {cache}",
    }


def v1(folder, limit, usage, cache=0):
    stat = f"active_file 1\ntotal_active_file {cache}\ntotal_inactive_file {cache}"
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": usage,
        f"memory/{folder}/memory.stat": stat,
    }


CASES = {
    "no cgroups": (None, {}, MACHINE),
    "no limit": ("0::/user", v2("user", "max", 100), MACHINE),
    "a limit above the machine's": ("0::/job", v2("job", 5000, 100), MACHINE),
    "a container": ("0::/", v2(".", 500, 100), 400),
    "a cache full of the checkpoint": ("0::/", v2(".", 500, 500, cache=200), 400),
    "a job around a task": ("0::/job/task", v2("job", 500, 300) | v2("job/task", "max", 9), 200),
    "a tighter task": ("0::/job/task", v2("job", 500, 300) | v2("job/task", 100, 10), 90),
    "over the limit": ("0::/", v2(".", 500, 501), 0),
    "v1 beside v2": (
        "5:cpu,cpuacct:/other\n4:memory:/job/task\n0::/",
        v1("job", 500, 300, cache=50) | v1("job/task", V1_NO_LIMIT, 9) | v1("other", 1, 0),
        300,
    ),
    "a v1 container that knows the host's name for it": (
        "4:hugetlb,memory:/pods/pod.slice:runtime:id",
        v1(".", 500, 100),
        400,
    ),
}


@pytest.mark.parametrize(("groups", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    write_cgroups(tmp_path, groups, files)
    assert free_host_bytes(tmp_path) == expected


def test_a_limit_on_the_address_space_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(vms=300))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (500, 900))
    assert free_host_bytes(tmp_path) == 200


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, math.inf),
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 4000, "cpu/cpu.cfs_period_us": 1000}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, math.inf),
    ],
)
def test_the_tightest_quota_counts(groups, files, expected, tmp_path):
    write_cgroups(tmp_path, groups, files)
    assert read_cpu_quota(tmp_path) == expected


def write_cgroups(root, groups, files):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
