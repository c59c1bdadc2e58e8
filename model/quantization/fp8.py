"""FP8 values with a scale for each block, as DeepSeek and Qwen publish them, or made at load."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import torch.nn.functional as F
from torch import finfo

from model.quantization.format import (
    EVERY_MODULE,
    Format,
    Module,
    Positive,
    Rule,
    count_runs,
    cover,
    match_names,
)
from ops.quantized import ALL_INPUTS, FP8, Quantized

ROW = 1, ALL_INPUTS
MIN_SCALE = 1e-30  # for a block of zeros


class Settings(msgspec.Struct):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Positive, Positive] | None = None
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None


def read_rules(fields: dict[str, Any]) -> list[Rule]:
    settings = msgspec.convert(fields, Settings)
    block = settings.weight_block_size
    chosen = Fp8(block, scale_name="weight_scale_inv") if block else Fp8(ROW, has_one_scale=True)
    ignored = [*(settings.ignored_layers or ()), *(settings.modules_to_not_convert or ())]
    return [*match_names(ignored, None), Rule(EVERY_MODULE, chosen)]


@dataclass(frozen=True)
class Fp8(Format):
    """`weight` is [outputs, inputs], and its scales [blocks of outputs, blocks of inputs]."""

    rounds_inputs: bool = field(default=True, kw_only=True)
    scale_name: str = "weight_scale"  # a factor, also where it is called an inverse
    has_one_scale: bool = False  # which is then repeated for each row

    def is_stored(self, module: Module) -> bool:
        return module.has(self.scale_name)

    def check(self, module: Module) -> None:
        module.check("weight", module.shape, [FP8])
        shape = tuple(map(count_runs, module.shape, self.block))
        if self.has_one_scale:
            shape = (1,) * len(module.checkpoint.shape(f"{module.name}.{self.scale_name}"))
        module.check(self.scale_name, shape)

    def read(self, module: Module, rows: range, columns: range) -> Quantized:
        if self.has_one_scale:
            scales = module.read(self.scale_name).reshape(1, 1).expand(len(rows), 1)
        else:
            scales = module.read(self.scale_name, *map(cover, (rows, columns), self.block))
        return Quantized(module.read("weight", rows, columns), scales.float().T, None, self.block)


@dataclass(frozen=True)
class Fp8AtLoad(Format):
    """A rank reads the whole of each block that it touches, so all ranks round alike."""

    block: tuple[int, int] = (128, 128)
    rounds_inputs: bool = field(default=True, kw_only=True)

    def is_stored(self, module: Module) -> bool:
        return False

    def check(self, module: Module) -> None:
        module.check("weight", module.shape)

    def read(self, module: Module, rows: range, columns: range) -> Quantized:
        height, width = self.block
        weights = module.read("weight", rows, columns).float()
        padded = F.pad(weights, (0, -len(columns) % width, 0, -len(rows) % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        largest = weights.new_tensor(finfo(FP8).max)  # a GPU would multiply by a number's inverse
        scales = (blocks.abs().amax((1, 3)) / largest).clamp(min=MIN_SCALE)
        values = (blocks / scales[:, None, :, None]).to(FP8).reshape(padded.shape)
        return Quantized(values[: len(rows), : len(columns)], scales.T, None, self.block)
