import logging
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from launch.errors import LaunchError
from launch.groups import join_groups
from launch.world import World
from serve.startup import _suggest_replicas


def test_a_link_that_corrupts_a_sum_stops_the_launch(monkeypatch):
    for name in ("init_process_group", "broadcast", "all_reduce"):
        monkeypatch.setattr(dist, name, lambda *args, **options: None)
    monkeypatch.setattr(dist, "new_group", lambda **options: dist.ProcessGroup(0, 2))
    with pytest.raises(LaunchError, match="wrong sum"):
        join_groups(World(size=2, local_size=2), torch.device("cpu"), dist.HashStore())


@pytest.mark.parametrize(("gpu_bytes", "is_hinted"), [(2000, True), (1100, False)])
def test_only_a_model_that_fits_one_gpu_gets_the_hint(
    monkeypatch, caplog, tmp_path, gpu_bytes, is_hinted
):
    (tmp_path / "weights").write_bytes(bytes(1000))
    properties = SimpleNamespace(total_memory=gpu_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    with caplog.at_level(logging.INFO):
        _suggest_replicas([tmp_path / "weights"], torch.device("cuda"))
    assert ("One server per GPU" in caplog.text) == is_hinted
