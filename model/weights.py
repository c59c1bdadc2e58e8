"""Layers declare the slices of tensors that they hold; a checkpoint or chance fills them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from tqdm import tqdm

from model.checkpoint import FLOAT_TYPES, Checkpoint, Slice
from model.quantization import Quantization

COPY_BYTES = 32 * 2**20  # at a time, in each thread
NUM_THREADS = 8
RANDOM_STD = 0.02


class Weights:
    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization | None = None
    ) -> None:
        self.device, self.quantization = device, quantization
        self._dtype = dtype
        self._targets: list[tuple[Slice, Tensor]] = []

    @property
    def num_bytes(self) -> int:
        return sum(target.nbytes for _, target in self._targets)

    def declare(self, *slices: Slice, dtype: torch.dtype | None = None) -> Tensor:
        """An unfilled tensor for the slices, one below the other, in `dtype` or the model's.

        It is never quantized: a matrix that the checkpoint has quantized is restored while loading.
        Loading again fills the same memory, so keep views of it and never copies.
        """
        heights = [len(piece.ranges[0]) for piece in slices]
        shape = sum(heights), *map(len, slices[0].ranges[1:])
        tensor = torch.empty(shape, dtype=dtype or self._dtype, device=self.device)
        self._targets += zip(slices, tensor.split(heights), strict=True)
        return tensor

    def declare_matrix(self, *slices: Slice) -> Tensor:
        """As `declare`, but quantized where the model is. Only `ops.linear` can use it."""
        return self.declare(*slices)

    def declare_experts(self, experts: list[list[Slice]]) -> Tensor:
        """Matrices of one shape, [num_experts, num_outputs, num_inputs], for `ops.experts`."""
        matrices = self.declare(*(piece for slices in experts for piece in slices))
        return matrices.unflatten(0, (len(experts), -1))

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise ModelError unless `load` would find all that it needs. Changes nothing."""
        for piece, target in self._targets:
            dtypes = FLOAT_TYPES if target.is_floating_point() else (target.dtype,)
            checkpoint.check(piece.name, piece.shape, dtypes)

    def load(self, checkpoint: Checkpoint, shows_progress: bool) -> None:
        """Read this rank's slices. Nothing is overwritten unless all of them are there."""
        self.check(checkpoint)

        def copy(job: tuple[str, list[range], Tensor]) -> int:
            name, index, target = job
            source = checkpoint.read(name, index)
            if target.is_cuda:  # pinning reads the file in this thread, outside the driver's lock
                with torch.cuda.device(self.device):
                    source = source.contiguous().pin_memory()
            return target.copy_(source).nbytes

        progress = tqdm(
            desc="Loading weights",
            total=self.num_bytes,
            unit="B",
            unit_scale=True,
            disable=not shows_progress,
        )
        with progress, ThreadPoolExecutor(NUM_THREADS) as threads:
            for num_bytes in threads.map(copy, self._list_copies()):
                progress.update(num_bytes)

    def randomize(self, seed: int) -> None:
        generator = torch.Generator(self.device).manual_seed(seed)
        for piece, target in self._targets:
            if piece.name.endswith("norm.weight"):
                target.fill_(1)
            elif not target.is_floating_point():
                target.zero_()
            else:
                target.normal_(std=RANDOM_STD, generator=generator)

    def _list_copies(self) -> Iterator[tuple[str, list[range], Tensor]]:
        for piece, target in self._targets:
            rows, *rest = piece.ranges
            step = max(1, COPY_BYTES // target[0].nbytes)
            for start in range(0, len(rows), step):
                yield piece.name, [rows[start : start + step], *rest], target[start : start + step]
