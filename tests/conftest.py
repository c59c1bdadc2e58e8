import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return torch.device("cuda:0" if HAS_GPU else "cpu")


@pytest.fixture
def kernel_device(device, monkeypatch):
    """Where Triton kernels run: on the GPU, or else in the interpreter."""
    pytest.importorskip("triton")
    if not HAS_GPU:
        from ops.kernels import chip

        monkeypatch.setattr(chip, "current_chip", lambda: chip.Chip(4, 99 * 1024, False))
    return device


@pytest.fixture
def random_widths(monkeypatch):
    from serve.scheduler.drafts import DraftPolicy
    from tests.drafter import draft_at_random

    monkeypatch.setattr(DraftPolicy, "choose", draft_at_random)
