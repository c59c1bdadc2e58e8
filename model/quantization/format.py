"""What each stored format provides, and which modules of a checkpoint have which."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor

from model.checkpoint import FLOAT_TYPES, Checkpoint
from ops.quantized import ALL_INPUTS, Quantized

EVERY_MODULE = re.compile("")
Positive = Annotated[int, msgspec.Meta(gt=0)]


class Module(NamedTuple):
    """The stored tensors of one linear layer, which are named `{name}.{part}`."""

    checkpoint: Checkpoint
    name: str
    shape: tuple[int, ...]  # outputs and inputs
    device: torch.device

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint

    def check(
        self, part: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOAT_TYPES
    ) -> None:
        self.checkpoint.check(f"{self.name}.{part}", shape, dtypes)

    def read(self, part: str, *index: range) -> Tensor:
        return self.checkpoint.read(f"{self.name}.{part}", index, self.device)


@dataclass(frozen=True)
class Format(ABC):
    is_4_bit: ClassVar[bool] = False

    block: tuple[int, int]  # the outputs and inputs that share a scale
    is_reordered: bool = False  # whether a group's inputs are scattered
    rounds_inputs: bool = field(default=False, kw_only=True)  # whether it is meant for FP8 inputs

    @abstractmethod
    def is_stored(self, module: Module) -> bool:
        """Whether the checkpoint has this module quantized."""

    @abstractmethod
    def check(self, module: Module) -> None:
        """Raise ModelError unless `read` would succeed."""

    def check_joined(self, first: str, module: Module) -> None:  # noqa: B027 (most have no limit)
        """Raise ModelError unless it can be in one product with the module named `first`."""

    @abstractmethod
    def read(self, module: Module, rows: range, columns: range) -> Quantized:
        """A part that starts on a multiple of 8, and of a block unless it lies within one.

        A reordered matrix's part may start inside a block, and has the scales of all groups.
        """


class Rule(NamedTuple):
    pattern: re.Pattern[str]  # matches the start of a module's name
    format: Format | None


class Quantization(NamedTuple):
    name: str
    rules: tuple[Rule, ...]  # the first that matches decides

    def format_of(self, module: str) -> Format | None:
        return next((rule.format for rule in self.rules if rule.pattern.match(module)), None)

    @property
    def alignment(self) -> int:
        """Shares of a width that are multiples of this cut no block."""
        blocks = [rule.format.block for rule in self.rules if rule.format]
        return math.lcm(*(size for block in blocks for size in block if size != ALL_INPUTS))


def match_names(names: Iterable[str], chosen: Format | None) -> list[Rule]:
    """For the modules whose names contain one of these, from a dot or an end to a dot or an end."""
    choices = "|".join(re.escape(name.strip(".")) for name in names)
    return [Rule(re.compile(rf"(.*\.)?({choices})(\.|$)"), chosen)] if choices else []


def cover(indices: range, size: int) -> range:
    """The runs of `size` that the indices touch."""
    return range(indices.start // size, -(-indices.stop // size))


def count_runs(length: int, size: int) -> int:
    return len(cover(range(length), size))
