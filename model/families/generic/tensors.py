"""Where in a checkpoint a Transformers model's tensors are, and which of them the ranks split."""

import re
from typing import Any

import torch
from torch import nn

from model.checkpoint import Slice
from model.errors import ModelError
from model.families.generic.skeleton import find_name


def find_stored(model: Any) -> dict[str, list[Slice]]:
    """For each tensor, the stored ones that make it when put one below the other.

    Transformers renames some tensors as it loads them, and stacks the experts. To learn how, it is
    asked to save stand-ins that have two columns, and a number of its own in every place.
    """
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    probes, owners, start = {}, {}, 0
    for name, shape in shapes.items():
        probe = torch.empty(_narrow(shape), dtype=torch.int32)
        probes[name] = probe.copy_(torch.arange(start, start + probe.numel()).view(probe.shape))
        owners[start], start = name, start + probe.numel()
    saved = revert_weight_conversion(model, probes).items()

    stored: dict[str, list[Slice]] = {}
    owner, start = "", 0
    for name, rows in sorted(saved, key=lambda item: item[1].flatten()[:1].tolist()):
        owner = owners.get(start, owner)
        expected = torch.arange(start, start + rows.numel(), dtype=torch.int32)
        whole = shapes[owner]
        is_plain = rows.dim() > 0 and rows.shape[1:] == ((2,) if whole[1:] else ())
        is_whole = rows.shape == _narrow(whole)
        if not ((is_plain or is_whole) and rows.flatten().equal(expected)):
            raise ModelError(f"its tensor {name} is not stored whole or as plain rows of a matrix")
        shape = whole if is_whole else (len(rows), *whole[1:][-1:])
        stored.setdefault(owner, []).append(Slice(name, shape))
        start += rows.numel()
    if unmatched := shapes.keys() - stored.keys():
        raise ModelError(f"its tensor {min(unmatched)} is stored as a part of another")
    return stored


def _narrow(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], 2) if len(shape) > 1 else shape


def find_split_linears(model: Any) -> dict[str, str]:
    """The linear layers of plain MLPs, each "colwise" or "rowwise" as the model's plan has it."""
    plan, decoder = model.config.base_model_tp_plan or {}, model.get_decoder()
    prefix, split = find_name(model, decoder), dict[str, str]()
    for path, block in decoder.named_modules():
        if not type(block).__name__.endswith("MLP"):
            continue
        pattern = re.sub(r"\.\d+\.", ".*.", path)
        owners = {name.rpartition(".")[0] for name in block.state_dict()}
        styles = {name: plan.get(f"{pattern}.{name}") for name in owners}
        if len({_split_width(block.get_submodule(name), styles[name]) for name in owners}) == 1:
            is_closed = {*styles.values()} == {"colwise", "rowwise"}
            split |= {f"{prefix}.{path}.{name}": str(styles[name]) for name in owners if is_closed}
    return split


def _split_width(module: nn.Module, style: str | None) -> int | None:
    if type(module) is not nn.Linear:
        return id(module)
    return module.out_features if style == "colwise" else module.in_features
