"""GPTQ in 4 bits, as AutoGPTQ and GPTQModel write it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch

from model.errors import ModelError
from model.quantization.format import EVERY_MODULE, Module, Rule, count_runs, cover, match_names
from model.quantization.nibbles import PER_WORD, GroupSize, Nibbles, block_of, unpack
from ops.quantized import Quantized, pack_4_bit

# Version 1 subtracts this from each word of zero points, so a zero point of 0 borrows.
VERSION_1_OFFSET = 0x11111111


class Settings(msgspec.Struct):
    bits: Literal[4]
    group_size: GroupSize
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"  # its newer name
    is_marlin_format: bool = False
    dynamic: dict[str, Any] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def read_rules(fields: dict[str, Any]) -> list[Rule]:
    settings = msgspec.convert(fields, Settings)
    rules = []
    for key, changes in (settings.dynamic or {}).items():
        if key.startswith("-:"):
            rules.append(Rule(re.compile(key.removeprefix("-:")), None))
        else:
            own = msgspec.convert(fields | msgspec.convert(changes, dict), Settings)
            rules.append(Rule(re.compile(key.removeprefix("+:")), _choose_format(own)))
    if listed := settings.modules_in_block_to_quantize:
        names = ["lm_head", *(name for names in listed for name in names)]
        return rules + match_names(names, _choose_format(settings))
    return [*rules, Rule(EVERY_MODULE, _choose_format(settings))]


def _choose_format(settings: Settings) -> "Gptq":
    if settings.is_marlin_format:
        raise ModelError("GPTQ with is_marlin_format is not supported; use the GPTQ checkpoint")
    is_reordered = settings.desc_act and not settings.static_groups and settings.group_size > 0
    is_version_1 = (settings.checkpoint_format or settings.format) == "gptq"
    return Gptq(block_of(settings.group_size), is_reordered, is_version_1)


@dataclass(frozen=True)
class Gptq(Nibbles):
    """`qweight` is [inputs / 8, outputs], and `g_idx` gives each input's group."""

    is_version_1: bool = True

    def check(self, module: Module) -> None:
        num_outputs, num_inputs = module.shape
        module.check("qweight", (num_inputs // PER_WORD, num_outputs), [torch.int32])
        self.check_groups(module)
        if self.is_reordered or module.has("g_idx"):
            module.check("g_idx", (num_inputs,), [torch.int32])
            groups = module.checkpoint.read(f"{module.name}.g_idx")
            runs = torch.arange(num_inputs, dtype=torch.int32) // self.block[1]
            if not (groups.sort().values if self.is_reordered else groups).equal(runs):
                raise ModelError(
                    f"the tensor {module.name}.g_idx does not fit the group_size, desc_act and "
                    "static_groups in config.json; check that the two belong together"
                )

    def check_joined(self, first: str, module: Module) -> None:
        names = f"{first}.g_idx", f"{module.name}.g_idx"
        if self.is_reordered and not torch.equal(*map(module.checkpoint.read, names)):
            raise ModelError(
                f"{' and '.join(names)} differ, which is not supported: projections of one "
                "input must order it alike"
            )

    def read(self, module: Module, rows: range, columns: range) -> Quantized:
        groups, order = cover(columns, self.block[1]), None
        if self.is_reordered:
            groups = range(count_runs(module.shape[1], self.block[1]))
            order = module.read("g_idx", columns)
        values = unpack(module.read("qweight", cover(columns, PER_WORD), rows).T)
        words = module.read("qzeros", groups, cover(rows, PER_WORD))
        zeros = unpack(words + VERSION_1_OFFSET if self.is_version_1 else words)
        return pack_4_bit(values, zeros, module.read("scales", groups, rows), order, self.block[1])
