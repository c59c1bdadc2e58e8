import psutil
import pytest
import torch

from launch import device
from launch.device import choose_device
from launch.errors import LaunchError
from launch.world import World


def test_a_gpu_that_torch_cannot_use_stops_the_launch(monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old.\nMore.")

    monkeypatch.setattr(device, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    with pytest.raises(LaunchError, match=r"too old\. Install the torch build .* --device cpu"):
        choose_device("auto", World(), 0)


@pytest.mark.parametrize(("local_size", "base_gpu_id"), [(3, 0), (2, 1)])
def test_ranks_need_a_gpu_each(monkeypatch, local_size, base_gpu_id):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(LaunchError, match="but 2 are visible"):
        choose_device("cuda", World(size=local_size, local_size=local_size), base_gpu_id)


@pytest.mark.parametrize(
    ("local_size", "variable", "quota", "expected"),
    [(2, "1", 99, [6]), (2, "1", 4.5, [2]), (16, "1", 99, [1]), (2, "3", 99, []), (1, "1", 99, [])],
)
def test_ranks_share_the_cores_by_default(monkeypatch, local_size, variable, quota, expected):
    counts = []
    monkeypatch.setattr(device, "read_cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(12))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    assert choose_device("cpu", World(size=local_size, local_size=local_size), 0).type == "cpu"
    assert counts == expected
