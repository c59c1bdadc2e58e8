"""The device memory that one slice of a checkpoint fills, plain or quantized."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from model.checkpoint import FLOAT_TYPES, Checkpoint, Slice
from model.quantization.format import Format, Module, cover
from model.quantization.parts import fit_block, read_part
from ops.quantized import Quantized, dequantize, pack_scales

COPY_BYTES = 32 * 2**20  # at a time, in each thread
CONVERTED_WEIGHTS = 4 * 2**20  # likewise; each passes through several float32 copies
RANDOM_STD = 0.02
RANDOM_FP8_STD, RANDOM_NIBBLE_STD = 32, 4.6  # of the values before they are scaled

Copy = Callable[[], int]  # fills a part, and returns its bytes


class PlainTarget(NamedTuple):
    piece: Slice
    tensor: Tensor
    stored: Format | None  # that the checkpoint may have it in

    @property
    def num_bytes(self) -> int:
        return self.tensor.nbytes

    def check(self, checkpoint: Checkpoint) -> None:
        module = _find_module(checkpoint, self.piece, self.tensor)
        if self.stored and self.stored.is_stored(module):
            self.stored.check(module)
        else:
            dtypes = FLOAT_TYPES if self.tensor.is_floating_point() else (self.tensor.dtype,)
            checkpoint.check(self.piece.name, self.piece.shape, dtypes)

    def list_copies(self, checkpoint: Checkpoint) -> Iterator[Copy]:
        module, (rows, *rest) = _find_module(checkpoint, self.piece, self.tensor), self.piece.ranges
        stored = self.stored if self.stored and self.stored.is_stored(module) else None

        def copy(part: slice) -> int:
            if stored:
                block = fit_block(stored, [rows[part]], *rest)
                source = dequantize(read_part(stored, module, rows[part], rest[0], block))
            else:
                source = checkpoint.read(self.piece.name, [rows[part], *rest], self.tensor.device)
            return self.tensor[part].copy_(source).nbytes

        most = CONVERTED_WEIGHTS if stored else COPY_BYTES // self.tensor.itemsize
        return (partial(copy, part) for part in _cut_rows(self.piece, most))

    def randomize(self, generator: Generator) -> None:
        if self.piece.name.endswith("norm.weight"):
            self.tensor.fill_(1)
        elif self.tensor.is_floating_point():
            self.tensor.normal_(std=RANDOM_STD, generator=generator)
        else:
            self.tensor.zero_()


class QuantizedTarget(NamedTuple):
    piece: Slice
    matrix: Quantized  # this slice's rows
    stored: Format
    first: Slice  # of those in one product, which share their order of inputs

    @property
    def num_bytes(self) -> int:
        return self.matrix.values.nbytes + self.matrix.scales.nbytes

    def check(self, checkpoint: Checkpoint) -> None:
        module = _find_module(checkpoint, self.piece, self.matrix.values)
        self.stored.check(module)
        if self.piece != self.first:
            self.stored.check_joined(name_module(self.first), module)

    def list_copies(self, checkpoint: Checkpoint) -> Iterator[Copy]:
        module = _find_module(checkpoint, self.piece, self.matrix.values)
        (rows, columns), block = self.piece.ranges, self.matrix.block

        def copy(part: slice) -> int:
            source = read_part(self.stored, module, rows[part], columns, block)
            target = select_rows(self.matrix, range(len(rows))[part])
            if target.groups is not None and source.groups is not None:
                target.groups.copy_(source.groups)
            values, scales = target.values.copy_(source.values), target.scales.copy_(source.scales)
            return values.nbytes + scales.nbytes

        return (partial(copy, part) for part in _cut_rows(self.piece, CONVERTED_WEIGHTS, block[0]))

    def randomize(self, generator: Generator) -> None:
        values, scales, groups, *_ = self.matrix
        if self.matrix.is_4_bit:
            values.random_(generator=generator)
            # The values' mean is 7.5, and so is that of the zero points.
            zeros = torch.empty_like(scales, dtype=torch.uint8).random_(7, 9, generator=generator)
            scales.copy_(pack_scales(scales.fill_(RANDOM_STD / RANDOM_NIBBLE_STD), zeros))
        else:
            scales.fill_(RANDOM_STD / RANDOM_FP8_STD)
            for part in _cut_rows(self.piece, CONVERTED_WEIGHTS):
                draws = torch.empty_like(values[part], dtype=torch.float32)
                values[part].copy_(draws.normal_(std=RANDOM_FP8_STD, generator=generator))
        if groups is not None:
            groups.random_(len(scales), generator=generator)


def name_module(piece: Slice) -> str:
    return piece.name.removesuffix(".weight")


def select_rows(matrix: Quantized, rows: range) -> Quantized:
    """A view. The rows start on a block."""
    blocks = cover(rows, matrix.block[0])
    return matrix._replace(
        values=matrix.values[rows.start : rows.stop],
        scales=matrix.scales[:, blocks.start : blocks.stop],
    )


def _find_module(checkpoint: Checkpoint, piece: Slice, target: Tensor) -> Module:
    return Module(checkpoint, name_module(piece), piece.shape, target.device)


def _cut_rows(piece: Slice, most: int, multiple: int = 1) -> list[slice]:
    """Runs of about `most` weights."""
    height, *rest = map(len, piece.ranges)
    step = max(most // math.prod(rest) // multiple, 1) * multiple
    return [slice(start, start + step) for start in range(0, height, step)]
