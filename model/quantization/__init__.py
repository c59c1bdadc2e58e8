"""The quantized formats that a checkpoint may have, or be given while loading."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from model.errors import ModelError
from model.quantization import awq, compressed_tensors, fp8, gptq
from model.quantization.format import EVERY_MODULE, Quantization, Rule

# By quant_method: what reads the rest of quantization_config.
METHODS: dict[str, Callable[[dict[str, Any]], list[Rule]]] = {
    "fp8": fp8.read_rules,
    "compressed-tensors": compressed_tensors.read_rules,
    "awq": awq.read_rules,
    "gptq": gptq.read_rules,
}


def find_settings(fields: dict[str, Any]) -> Any:
    return fields.get("quantization_config") or fields.get("compression_config")


def find_quantization(fields: dict[str, Any], flag: str | None) -> Quantization | None:
    """From the fields of config.json and --quantization. None for an unquantized model."""
    settings, wanted = find_settings(fields), flag and flag.removesuffix("_marlin")
    if wanted and wanted not in METHODS:
        raise ModelError(f"--quantization {flag} is not supported; these are: {', '.join(METHODS)}")
    if not settings:
        if flag not in (None, "fp8"):
            raise ModelError(
                f"--quantization {flag} needs a checkpoint in that format, and this one is not "
                "quantized; only fp8 can be applied while loading"
            )
        return Quantization("fp8", (Rule(EVERY_MODULE, fp8.Fp8AtLoad()),)) if flag else None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else None).lower()
    if method not in METHODS:
        raise ModelError(
            f"the checkpoint is quantized with quant_method {method!r}, which is not supported; "
            f"these are: {', '.join(METHODS)}"
        )
    if wanted and wanted != method:
        raise ModelError(
            f"--quantization {flag} contradicts the checkpoint, which is {method}; leave it out"
        )
    try:
        return Quantization(method, tuple(METHODS[method](settings)))
    except (msgspec.ValidationError, re.error) as error:
        raise ModelError(
            f"this {method} checkpoint's quantization_config is not supported: {error}"
        ) from error
