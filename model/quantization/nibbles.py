"""What AWQ and GPTQ share: 4-bit values, eight to an int32, in groups with zero points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from model.errors import ModelError
from model.quantization.format import Format, Module, count_runs
from ops.quantized import ALL_INPUTS, NIBBLE

PER_WORD = 8
GroupSize = Annotated[int, msgspec.Meta(ge=-1)]  # -1 or 0 for whole rows


@dataclass(frozen=True)
class Nibbles(Format):
    """`scales` is [groups, outputs] and `qzeros` [groups, outputs / 8]; `qweight` varies."""

    is_4_bit = True

    def is_stored(self, module: Module) -> bool:
        return module.has("qweight")

    def check_groups(self, module: Module) -> None:
        num_outputs, num_inputs = module.shape
        if num_outputs % PER_WORD or num_inputs % PER_WORD:
            raise ModelError(f"{module.name} cannot be 4-bit: its sizes are not multiples of 8")
        num_groups = count_runs(num_inputs, self.block[1])
        module.check("scales", (num_groups, num_outputs))
        module.check("qzeros", (num_groups, num_outputs // PER_WORD), [torch.int32])


def block_of(group_size: int) -> tuple[int, int]:
    return 1, group_size if group_size > 0 else ALL_INPUTS


def unpack(words: Tensor, nibbles: Sequence[int] = range(PER_WORD)) -> Tensor:
    """[height, width] to uint8 [height, 8 * width]. A word's value i is in its `nibbles[i]`."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape, 4)
    values = [octets[..., place // 2] >> 4 * (place % 2) & NIBBLE for place in nibbles]
    return torch.stack(values, dim=-1).flatten(1)
