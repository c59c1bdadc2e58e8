"""The tensors in a folder of safetensors files."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.errors import ModelError

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Any] = {}  # by tensor name
        for path in list_files(folder):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {path} ({error}); download it again") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def are_equal(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        for name in (first, second):
            self.check(name, shape)
        whole = [range(size) for size in shape]
        return self.read(first, whole).equal(self.read(second, whole))

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files:
            raise ModelError(
                f"the tensor {name} is missing from {self._folder}; "
                "check that the download is complete and that config.json belongs to it"
            )
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ModelError(
                f"the tensor {name} has the shape {stored.get_shape()}, but config.json calls for "
                f"{list(shape)}; check that the two belong together"
            )
        if stored.get_dtype() not in FLOAT_TYPES:
            raise ModelError(
                f"the tensor {name} is quantized ({stored.get_dtype()}); use the unquantized model"
            )

    def read(self, name: str, index: list[range]) -> Tensor:
        slices = tuple(slice(part.start, part.stop) for part in index)
        tensor: Tensor = self._files[name].get_slice(name)[slices]
        return tensor


def list_files(folder: Path) -> list[Path]:
    """A single file wins over an index, which Transformers leaves behind when it saves anew."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise ModelError(
            f"{folder} has neither {single.name} nor {index.name}; save the model with "
            "Transformers' save_pretrained, or pass --load-format dummy for random weights"
        )
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise ModelError(f"cannot read {index} ({error!r}); download it again") from error
    return [folder / name for name in sorted(names)]
