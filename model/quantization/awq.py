"""AWQ in AutoAWQ's GEMM layout."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch

from model.errors import ModelError
from model.quantization.format import EVERY_MODULE, Module, Rule, cover
from model.quantization.nibbles import PER_WORD, GroupSize, Nibbles, block_of, unpack
from ops.quantized import Quantized, pack_4_bit

NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # that hold a word's eight outputs
OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class Settings(msgspec.Struct):
    bits: Literal[4]
    group_size: GroupSize
    version: Literal["gemm", "GEMM"] = "gemm"
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


def read_rules(fields: dict[str, Any]) -> list[Rule]:
    settings = msgspec.convert({OLD_NAMES.get(key, key): fields[key] for key in fields}, Settings)
    if not settings.zero_point:
        raise ModelError("AWQ without a zero_point is not supported")
    # AutoAWQ, SGLang and vLLM look for a name anywhere in a module's, not only between dots.
    names = "|".join(map(re.escape, settings.modules_to_not_convert or ()))
    ignored = [Rule(re.compile(f".*({names})"), None)] if names else []
    return [*ignored, Rule(EVERY_MODULE, Awq(block_of(settings.group_size)))]


@dataclass(frozen=True)
class Awq(Nibbles):
    """`qweight` is [inputs, outputs / 8]."""

    def check(self, module: Module) -> None:
        num_outputs, num_inputs = module.shape
        module.check("qweight", (num_inputs, num_outputs // PER_WORD), [torch.int32])
        self.check_groups(module)

    def read(self, module: Module, rows: range, columns: range) -> Quantized:
        words, groups = cover(rows, PER_WORD), cover(columns, self.block[1])
        values = unpack(module.read("qweight", columns, words), NIBBLES).T
        zeros = unpack(module.read("qzeros", groups, words), NIBBLES)
        return pack_4_bit(values, zeros, module.read("scales", groups, rows), None, self.block[1])
