"""From config.json and the user's overrides to Transformers' config, the `source` of ours."""

import json
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

from torch import Tensor

from model.errors import ModelError

ROPE_NUMBERS = {"rope_theta", "factor", "attn_factor", "original_max_position_embeddings"}


def read_fields(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    try:
        fields = dict(json.loads(path.read_bytes(), object_hook=_restore_infinity))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"cannot read {path} ({error}); the model must be a Transformers checkpoint"
        ) from error
    if isinstance(kinds := fields.get("layer_types"), list):
        count = overrides.get("num_hidden_layers", len(kinds))
        if _outdates_layer_types(overrides, kinds) or count not in range(len(kinds) + 1):
            del fields["layer_types"]  # Transformers derives them again
        else:
            fields["layer_types"] = kinds[: int(count)]
    if not any(name.startswith("rope_") for name in overrides):
        return fields | overrides
    # Both generations of RoPE's names in the older form, so that an override replaces its part.
    merged: dict[str, Any] = {}
    for layer in (fields, deepcopy(overrides)):
        rope = layer.pop("rope_parameters", None) or {}
        if any(isinstance(value, dict) for value in rope.values()):  # by the type of layer
            merged["rope_parameters"], rope = rope, {}
        merged |= {
            name: rope.pop(name) for name in {"rope_theta", "partial_rotary_factor"} & {*rope}
        }
        merged |= ({"rope_scaling": rope} if rope else {}) | layer
    return merged


def parse_fields(
    fields: dict[str, Any], known_type: str | None, folder: Path, trust_remote_code: bool
) -> Any:
    """Code that came with the checkpoint is run only if Transformers has no class for it."""
    from transformers import CONFIG_MAPPING, AutoConfig

    named = str(fields.get("model_type"))
    model_type = named if named in CONFIG_MAPPING else known_type
    if not model_type and not (trust_remote_code and fields.get("auto_map")):
        remedy = (
            "pass --trust-remote-code" if fields.get("auto_map") else "try a newer Transformers"
        )
        raise ModelError(f"Transformers does not know the model_type {named!r}; {remedy}")
    try:
        if model_type:
            kind = CONFIG_MAPPING[model_type]
        else:
            kind = type(AutoConfig.from_pretrained(folder, trust_remote_code=True))
        source = kind.from_dict(deepcopy(fields))  # Transformers writes into what it is given
    except Exception as error:  # Transformers' validators raise many kinds
        raise ModelError(f"the model's config.json is not valid: {error}") from error
    rope = getattr(source, "rope_parameters", None) or {}
    for name, value in rope.items():
        if name in ROPE_NUMBERS and isinstance(value, str):  # Transformers lets these through
            raise ModelError(f"the model's {name} is the text {value!r}; write it without quotes")
    # Transformers ignores attn_factor, but its publishers count on SGLang and vLLM, which apply it.
    factor = rope.get("attn_factor")
    if rope.get("rope_type") == "yarn" and factor and not rope.get("attention_factor"):
        _, gain = scale_rope(source, head_dim=64)  # the gain is the same for any width
        rope["attention_factor"] = gain * factor
    source.name_or_path = folder
    return source


def scale_rope(source: Any, head_dim: int) -> tuple[Tensor, float]:
    """The frequencies and the gain of any RoPE but the default."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    own = copy(source)
    own.head_dim = head_dim  # Mixtral's is None, and DeepSeek's may be that of a whole head
    frequencies, gain = ROPE_INIT_FUNCTIONS[own.rope_parameters["rope_type"]](own)
    return frequencies, gain


def choose_max_length(source: Any, context_length: int | None) -> int:
    rope = getattr(source, "rope_parameters", None) or {}
    longest = getattr(source, "max_position_embeddings", None) or context_length
    if not longest:
        raise ModelError("config.json has no max_position_embeddings; pass --context-length")
    trained = rope.get("original_max_position_embeddings") or longest
    # Past these lengths, dynamic scaling and LongRoPE would change the angles of cached keys.
    if rope.get("rope_type") in ("linear", "yarn"):
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    elif rope.get("rope_type") == "longrope":
        longest = trained
    if context_length and context_length > longest:
        raise ModelError(
            f"--context-length {context_length} is above the model's {longest}; "
            "to go further, set rope_scaling with --json-model-override-args"
        )
    return int(context_length or longest)


def _outdates_layer_types(overrides: dict[str, Any], kinds: list[str]) -> bool:
    """A new size for a window does not: Ministral's pattern is in no other field."""
    is_resized = overrides.get("sliding_window") and "sliding_attention" in kinds
    toggles_window = "sliding_window" in overrides and not is_resized
    return toggles_window or bool(overrides.keys() & {"use_sliding_window", "max_window_layers"})


def _restore_infinity(fields: dict[str, Any]) -> Any:
    """Transformers wraps the numbers that JSON lacks."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
