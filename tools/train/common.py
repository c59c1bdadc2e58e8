"""The text to train on, and the loop."""

import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from tqdm import trange

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def read_sources() -> list[str]:
    """The modules of Python's standard library, which every machine has, in a fixed order."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    Random(0).shuffle(paths)
    return [path.read_text(encoding="utf-8") for path in paths]


def cut_windows(texts: Iterable[list[int]], length: int) -> Tensor:
    """[num_windows, length], shuffled."""
    tokens = torch.tensor([token for text in texts for token in text])
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    return windows[torch.randperm(len(windows))].to(DEVICE)


def autocast() -> torch.autocast:
    is_fast = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_fast)


def fit(module: torch.nn.Module, find_loss: Callable[[], Tensor], num_steps: int) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, num_steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in (progress := trange(num_steps, desc="Training")):
        with autocast():
            loss = find_loss()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
