"""The FP8 schemes of compressed-tensors, which llm-compressor writes."""

import re
from typing import Any, Literal

import msgspec

from model.errors import ModelError
from model.quantization.format import EVERY_MODULE, Format, Positive, Rule
from model.quantization.fp8 import ROW, Fp8

CLASS_TARGET, PATTERN_PREFIX = "Linear", "re:"


class Numbers(msgspec.Struct):
    type: Literal["float"]
    num_bits: Literal[8]


class Scheme(Numbers):
    strategy: Literal["tensor", "channel", "block"]
    symmetric: bool = True
    block_structure: tuple[Positive, Positive] | None = None


class Group(msgspec.Struct):
    targets: list[str]
    weights: Scheme | None = None
    input_activations: Numbers | None = None


class Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class Settings(msgspec.Struct):
    format: Literal["float-quantized", "naive-quantized", "mixed-precision"]
    config_groups: dict[str, Group]
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None  # AngelSlim's name for it
    sparsity_config: Sparsity | None = None
    transform_config: dict[str, Any] | None = None


def read_rules(fields: dict[str, Any]) -> list[Rule]:
    settings = msgspec.convert(fields, Settings)
    if settings.transform_config:
        raise ModelError("compressed-tensors with a transform_config is not supported")
    formats = {
        target: _choose_format(group.weights, bool(group.input_activations))
        for group in settings.config_groups.values()
        for target in group.targets
    }
    # A name comes before a pattern, and a pattern before a class.
    order = sorted(formats, key=lambda t: (t == CLASS_TARGET, t.startswith(PATTERN_PREFIX), t))
    ignored = [
        Rule(_compile(target), None) for target in settings.ignore or settings.ignored_layers or ()
    ]
    return ignored + [Rule(_compile(target), formats[target]) for target in order]


def _choose_format(scheme: Scheme | None, rounds_inputs: bool) -> Format | None:
    if scheme is None:
        return None
    if not scheme.symmetric:
        raise ModelError("compressed-tensors FP8 that is not symmetric is not supported")
    if scheme.strategy != "block":
        return Fp8(ROW, rounds_inputs=rounds_inputs, has_one_scale=scheme.strategy == "tensor")
    if scheme.block_structure is None:
        raise ModelError("compressed-tensors' block strategy needs a block_structure")
    return Fp8(scheme.block_structure, rounds_inputs=rounds_inputs)


def _compile(target: str) -> re.Pattern[str]:
    if target.startswith(PATTERN_PREFIX):
        return re.compile(target.removeprefix(PATTERN_PREFIX))
    return EVERY_MODULE if target == CLASS_TARGET else re.compile(f"{re.escape(target)}$")
