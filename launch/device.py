"""Which device a rank computes on."""

import os
from pathlib import Path

import psutil
import torch

from launch.cgroups import read_cpu_quota
from launch.errors import LaunchError
from launch.world import World

MIN_CAPABILITY = (8, 0)


def choose_device(kind: str, world: World, base_gpu_id: int) -> torch.device:
    """`kind` is "auto", "cuda" or "cpu". A GPU that is there but unusable is an error."""
    if kind == "cpu" or (kind == "auto" and not (torch.cuda.is_available() or _has_gpu())):
        _share_cores(world)
        return torch.device("cpu")
    _start_cuda()
    if base_gpu_id + world.local_size > torch.cuda.device_count():
        raise LaunchError(
            f"this node's ranks need {world.local_size} GPUs starting at GPU {base_gpu_id}, but "
            f"{torch.cuda.device_count()} are visible. Lower --nproc-per-node, --tp or "
            "--base-gpu-id, or widen CUDA_VISIBLE_DEVICES"
        )
    device = torch.device("cuda", base_gpu_id + world.local_rank)
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise LaunchError(f"{name} is older than Ampere. Use a newer GPU, or pass --device cpu")
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise LaunchError(
            f"{device} cannot run a kernel: {_first_line(error)}. See with nvidia-smi whether "
            "another process holds it, and choose a free one with --base-gpu-id"
        ) from error
    return device


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU (threads per rank: {torch.get_num_threads()})"


def _has_gpu() -> bool:
    """Whether the driver offers one, whatever torch makes of it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def _start_cuda() -> None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the first
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
        raise LaunchError(
            f"torch {torch.__version__}, built for {build}, cannot use a GPU here: "
            f"{_first_line(error)}. Install the torch build for the CUDA "
            "version that nvidia-smi shows (https://pytorch.org/get-started/locally/), update "
            "the driver, or pass --device cpu"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _share_cores(world: World) -> None:
    """Divide the cores among the node's ranks, unless the user has chosen a thread count."""
    torchruns_default = "1" if world.local_size > 1 else None
    if os.environ.get("OMP_NUM_THREADS") in (None, torchruns_default):
        num_cpus = len(psutil.Process().cpu_affinity())
        num_cores = min(num_cpus, psutil.cpu_count(logical=False) or num_cpus, read_cpu_quota())
        torch.set_num_threads(max(1, int(num_cores) // world.local_size))
