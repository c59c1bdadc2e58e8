"""The tensors in a folder of safetensors or PyTorch files, mapped into memory and read by parts."""

import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError

FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SAFETENSORS_TYPES = dict(zip(("BF16", "F16", "F32", "F64"), FLOAT_TYPES, strict=True)) | {
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
}


class Slice(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range | None = None
    columns: range | None = None

    @property
    def ranges(self) -> list[range]:
        """Of each dimension. A scalar has one row."""
        chosen = {0: self.rows, 1: self.columns}
        whole = enumerate(map(range, self.shape or (1,)))
        return [every if (own := chosen.get(dim)) is None else own for dim, every in whole]


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a name, for the types that nothing here reads
    data: Any  # indexing it gives a tensor


class Checkpoint:
    def __init__(self, folder: Path, load_format: str = "auto") -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] = {}
        paths, weight_map = _find_files(folder, load_format)
        for path in paths:
            open_file = _open_safetensors if path.suffix == ".safetensors" else _open_pickle
            try:
                entries = open_file(path)
            except (OSError, RuntimeError, SafetensorError) as error:
                raise ModelError(f"cannot read {path} ({error}); download it again") from error
            for name in entries.keys() & self._entries.keys():
                if folder / weight_map.get(name, "") != path:  # a copy that the index disowns
                    del entries[name]
            self._entries |= entries

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._entries:
            module, splits = name.rpartition(".")[0], (own.rpartition(".") for own in self)
            parts = sorted(part for owner, _, part in splits if module and owner == module)
            advice = (
                f", where its module has {', '.join(parts)}; check that config.json and its "
                "quantization_config describe this checkpoint"
                if parts
                else "; check that the download is complete and that config.json belongs to it"
            )
            raise ModelError(f"the tensor {name} is missing from {self._folder}{advice}")
        return self._entries[name].shape

    def are_equal(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        for name in (first, second):
            self.check(name, shape)
        return self.read(first).equal(self.read(second))

    def check(
        self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = FLOAT_TYPES
    ) -> None:
        if self.shape(name) != shape:
            raise ModelError(
                f"the tensor {name} has the shape {list(self.shape(name))}, but config.json calls "
                f"for {list(shape)}; check that the two belong together"
            )
        if (dtype := self._entries[name].dtype) not in dtypes:
            raise ModelError(
                f"the tensor {name} is {dtype}, but config.json calls for {dtypes[0]}; check that "
                "its quantization_config describes this checkpoint"
            )

    def check_finite(self, rank: int, num_ranks: int) -> None:
        """Read this rank's turn of the tensors whole. Buffers such as masks may be infinite."""
        for name in sorted(self._entries)[rank::num_ranks]:
            if self._entries[name].dtype in FLOAT_TYPES and (tensor := self.read(name)).numel():
                extremes = torch.stack(tensor.aminmax())
                if extremes.isnan().any() or (extremes.isinf().any() and "weight" in name):
                    raise ModelError(f"the tensor {name} has values that are not finite")

    def read(
        self, name: str, index: Sequence[range] = (), device: torch.device | None = None
    ) -> Tensor:
        """In its stored type, whatever that is. `index` chooses among the first dimensions."""
        shape, _, data = self._entries[name]
        slices = tuple(slice(part.start, part.stop) for part in index[: len(shape)])
        tensor: Tensor = data[slices or ...]
        if device and device.type == "cuda":
            with torch.cuda.device(device):  # pinning reads the file outside the driver's lock
                return tensor.contiguous().pin_memory().to(device)
        return tensor


def list_files(folder: Path, load_format: str = "auto") -> list[Path]:
    return _find_files(folder, load_format)[0]


def _find_files(folder: Path, load_format: str) -> tuple[list[Path], dict[str, str]]:
    """The files, and the index's map from tensors to their names.

    A single file wins over an index, which Transformers leaves behind when it saves anew.
    """
    kinds = FILE_NAMES[:1] if load_format == "safetensors" else FILE_NAMES
    for kind in kinds:
        single, index = folder / kind, folder / f"{kind}.index.json"
        if single.exists():
            return [single], {}
        if index.exists():
            try:
                weight_map = json.loads(index.read_bytes())["weight_map"]
                return [folder / name for name in sorted({*weight_map.values()})], weight_map
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ModelError(f"cannot read {index} ({error!r}); download it again") from error
    raise ModelError(
        f"{folder} has neither {' nor '.join(kinds)} nor an index of shards; name a checkpoint "
        "that Transformers saved (not GGUF), or pass --load-format dummy for random weights"
    )


def _open_safetensors(path: Path) -> dict[str, _Entry]:
    file: Any = safe_open(path, "pt")
    entries = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        data = file.get_slice(name)
        dtype = data.get_dtype()
        entries[name] = _Entry(tuple(data.get_shape()), SAFETENSORS_TYPES.get(dtype, dtype), data)
    return entries


def _open_pickle(path: Path) -> dict[str, _Entry]:
    refusal = f"{path} holds something other than named tensors; convert it to safetensors"
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ModelError(refusal) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ModelError(refusal)
    return {
        name: _Entry(tuple(data.shape), data.dtype, data.detach()) for name, data in tensors.items()
    }
