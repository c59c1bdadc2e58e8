"""Checks a checkpoint's config.json, and reduces it to a `ModelConfig`."""

from pathlib import Path
from typing import Any

import torch

from model.config import ModelConfig
from model.errors import ModelError
from model.families import FAMILIES
from model.families.generic.trial import try_model
from model.quantization import find_quantization, find_settings
from model.source import choose_max_length, parse_fields, read_fields
from model.variant import Mixture

TORCH_DTYPES = {"half": torch.float16, "float": torch.float32} | {
    name: getattr(torch, name) for name in ("bfloat16", "float16", "float32")
}


def load_model_config(
    folder: Path,
    *,
    dtype: str = "auto",
    context_length: int | None = None,
    overrides: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    ep_size: int = 1,
    is_invariant: bool = False,
) -> ModelConfig:
    fields = read_fields(folder / "config.json", overrides or {})
    names = [*map(str, fields.get("architectures") or [])]
    if not names:
        raise ModelError("config.json names no architectures; it must be a Transformers checkpoint")
    architecture = next((name for name in names if name in FAMILIES), names[0])
    family = FAMILIES.get(architecture)
    source = parse_fields(fields, family.model_type if family else None, folder, trust_remote_code)
    if fields.get("is_causal") is False:
        raise ModelError("is_causal false is not supported; a token sees only those before it")
    if family:
        layers = _read_own_layers(source, architecture)
    elif quantization or find_settings(fields) or ep_size > 1 or is_invariant:
        raise ModelError(
            "quantized weights, --ep-size and --enable-deterministic-inference are not supported "
            f"for {architecture}, but only for {', '.join(FAMILIES)}"
        )
    else:
        layers = try_model(source, architecture, context_length)
    _check_experts(layers["variant"].mixture, architecture, ep_size)
    saved_dtype = torch.bfloat16 if source.dtype == torch.bfloat16 else torch.float16
    return ModelConfig(
        architecture=architecture,
        max_length=choose_max_length(source, context_length),
        dtype=saved_dtype if dtype == "auto" else TORCH_DTYPES[dtype],
        quantization=find_quantization(fields, quantization),
        has_fp8_cache=kv_cache_dtype == "fp8_e4m3",
        ep_size=ep_size,
        is_invariant=is_invariant,
        source=source,
        **layers,
    )


def _read_own_layers(source: Any, architecture: str) -> dict[str, Any]:
    """Another family's model_type will do, if its config has every field that this one reads."""
    family, model_type = FAMILIES[architecture], type(source).model_type
    refusal = ModelError(
        f"config.json gives {architecture} the model_type {model_type!r}, and not "
        f"{family.model_type!r}; correct one of them with --json-model-override-args"
    )
    # Transformers renames a Mistral that has layer_types.
    if model_type not in {"ministral", *(own.model_type for own in FAMILIES.values())}:
        raise refusal
    try:
        return family.read_layers(source, family.describe(source))
    except AttributeError as error:
        if model_type == family.model_type:
            raise
        raise refusal from error


def _check_experts(mixture: Mixture | None, architecture: str, ep_size: int) -> None:
    if ep_size > 1 and not (mixture and mixture.layers):
        raise ModelError(f"--ep-size cannot be used: this {architecture} has no experts to place")
    if mixture and mixture.layers:
        routing = mixture.routing
        group_size, rest = divmod(mixture.num_experts, routing.num_groups)
        num_open = group_size * min(routing.top_groups, routing.num_groups)
        if rest or not 0 < routing.top_k <= num_open or (routing.num_groups > 1 and group_size < 2):
            raise ModelError(
                f"config.json asks for {routing.top_k} of {mixture.num_experts} experts from "
                f"{routing.top_groups} of {routing.num_groups} equal groups, which cannot be done"
            )
