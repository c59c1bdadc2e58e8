"""Watches a model call for attention, to learn what it needs and to name what we lack."""

from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.errors import ModelError
from model.families.generic.attention import Heads

IMPLEMENTATION = "lockstep_survey"
REGISTRY_LOCK = Lock()  # Transformers has one table of attention functions for the process
MAX_HEAD_DIM = 256
# Arguments of the attention interface that we honour, or that cannot change a result.
UNDERSTOOD = {
    *("scaling", "dropout", "sliding_window", "is_causal", "position_ids", "cache_position"),
    *("use_cache", "output_attentions", "output_hidden_states", "output_router_logits"),
}
LACKING = {
    "softcap": "soft-capping of attention scores",
    "s_aux": "attention sinks",
    "position_bias": "a bias on attention scores",
    "alibi": "ALiBi",
}


class Call(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int


def survey_attention(model: Any, max_length: int) -> Heads:
    with REGISTRY_LOCK:
        calls = _list_calls(model, max_length)
    if len(calls) != model.config.num_hidden_layers:
        raise ModelError(
            f"its {model.config.num_hidden_layers} layers call Transformers' attention interface "
            f"{len(calls)} times, not once each"
        )
    num_heads, num_kv_heads, head_dims, windows = zip(*calls, strict=True)
    if len({*num_heads}) > 1 or len({*num_kv_heads}) > 1:
        raise ModelError("its layers differ in their numbers of heads")
    if max(head_dims) > MAX_HEAD_DIM:
        raise ModelError(f"its heads have {max(head_dims)} values, and ours at most {MAX_HEAD_DIM}")
    return Heads(num_heads[0], num_kv_heads[0], -(-max(head_dims) // 8) * 8, windows)


def _list_calls(model: Any, max_length: int) -> list[Call]:
    from transformers import AttentionInterface, AttentionMaskInterface

    calls: list[Call] = []
    AttentionInterface.register(IMPLEMENTATION, partial(_note_call, calls))
    AttentionMaskInterface.register(IMPLEMENTATION, partial(_sample_mask, max_length))
    model.config._attn_implementation = IMPLEMENTATION
    try:
        model.get_decoder()(torch.tensor([[1, 2]]), use_cache=False)
    except ModelError:
        raise
    except Exception:  # attention of a model's own cannot use our mask
        if calls:
            raise
    if not calls:
        raise ModelError(
            "it does not reach Transformers' attention interface, so it has ALiBi, recurrent "
            "state or other attention of its own"
        )
    return calls


def _note_call(
    calls: list[Call],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, given in options.items():
        if given is not None and name not in UNDERSTOOD:
            raise ModelError(f"it needs {LACKING.get(name, f'the attention argument {name}')}")
    head_dim = max(key.shape[3], value.shape[3])
    calls.append(Call(query.shape[1], key.shape[1], head_dim, _find_window(attention_mask)))
    return value.new_zeros((1, query.shape[2], query.shape[1], value.shape[3])), None


def _sample_mask(length: int, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """In place of the mask for two tokens: a few rows of that for the longest sequence."""
    queries, keys = _list_positions(length)
    zero = torch.tensor(0)
    return mask_function(zero, zero, queries, keys).expand(1, 1, len(queries), len(keys))


def _find_window(mask: Tensor | None) -> int:
    if mask is not None and mask.dtype == torch.bool:
        queries, keys = _list_positions(mask.shape[3])
        window = int(mask[0, 0, -1].sum())
        if mask[0, 0].equal((keys <= queries) & (keys > queries - window)):
            return window if window < len(keys) else 0
    raise ModelError("its attention mask is neither causal nor a sliding window")


def _list_positions(length: int) -> tuple[Tensor, Tensor]:
    queries = torch.tensor([0, length // 3, length // 2, length - 2, length - 1]).clamp(min=0)
    return queries[:, None], torch.arange(length)
