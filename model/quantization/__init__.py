"""The quantized formats that a checkpoint may have, or be given while loading."""

from typing import Any, NamedTuple

from model.errors import ModelError


class Quantization(NamedTuple):
    name: str


def find_quantization(fields: dict[str, Any], flag: str | None) -> Quantization | None:
    """From the fields of config.json and --quantization. None for an unquantized model."""
    if flag or fields.get("quantization_config"):
        raise ModelError("quantized models are not supported; use the unquantized model")
    return None
