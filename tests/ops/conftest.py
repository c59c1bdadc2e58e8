import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def half(kernel_device):
    """The interpreter cannot multiply bfloat16."""
    return torch.bfloat16 if kernel_device.type == "cuda" else torch.float16


@pytest.fixture
def randn(kernel_device):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(kernel_device, dtype)
