"""Decides, from its config alone, whether a Transformers model can be served correctly."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.batch import Batch
from model.errors import ModelError
from model.families.generic.attention import Heads, Step
from model.families.generic.halves import Halves
from model.families.generic.skeleton import find_name
from model.families.generic.sketch import NarrowProducts, build_sketch
from model.families.generic.survey import survey_attention
from model.families.generic.tensors import find_stored
from model.sharding import Shard
from model.source import choose_max_length
from model.variant import Variant
from ops.attention.interface import Geometry, Spans
from ops.attention.plain import PlainAttention
from ops.tables import Places

NUM_TOKENS = 16
TOLERANCE = 1e-3  # of the logits' norm; rounding in float32 stays far below it
LAYER_TYPES = ("full_attention", "sliding_attention")


def try_model(source: Any, architecture: str, context_length: int | None) -> dict[str, Any]:
    """The fields of a `ModelConfig` that describe the layers, as they were seen at work."""
    states_length = getattr(source, "max_position_embeddings", None) or context_length
    max_length = choose_max_length(source, context_length if states_length else NUM_TOKENS)
    try:
        _refuse_by_config(source)
        model = build_sketch(source)
        if type(model).__name__ != architecture:
            raise ModelError(f"the text generator of its model_type is {type(model).__name__}")
        with torch.inference_mode(), NarrowProducts() as products:
            return _try_sketch(model, products, max_length)
    except Exception as error:  # the model's code may fail in any way
        reason = str(error).strip().partition("\n")[0]
        if not isinstance(error, ModelError):
            reason = f"its code fails on our attention ({type(error).__name__}: {reason})"
        raise ModelError(f"the architecture {architecture} is not supported: {reason}") from error


def _refuse_by_config(source: Any) -> None:
    if source.is_encoder_decoder or source.get_text_config() is not source:
        raise ModelError("it is more than a decoder of text")
    for kind in getattr(source, "layer_types", None) or ():
        if kind not in LAYER_TYPES:
            raise ModelError(f"it has {kind} layers")


def _try_sketch(model: Any, products: NarrowProducts, max_length: int) -> dict[str, Any]:
    heads, stored = survey_attention(model, max_length), find_stored(model)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (stored[f"{find_name(model, end)}.weight"][0].name for end in ends)
    fields = heads._asdict() | {
        "is_generic": True,
        "mlp_size": products.max_outputs,
        "norm_eps": 0.0,
        "variant": Variant(),
        "embedding_name": embedding,
        "head_name": embedding if ends[0].weight.is_set_to(ends[1].weight) else head,
    }
    hidden, logits = _compare(model, heads, max_length)
    return fields | {"vocab_size": logits.shape[1], "hidden_size": hidden.shape[1]}


def _compare(model: Any, heads: Heads, max_length: int) -> tuple[Tensor, Tensor]:
    """The hidden states and logits on our attention, if the model's own gives the same."""
    tokens = torch.arange(3, 3 + min(NUM_TOKENS, max_length)) * 7 % model.config.vocab_size
    model.config._attn_implementation = "eager"
    expected = model(input_ids=tokens[None], use_cache=False).logits[0]
    halves = Halves(model, len(heads.windows))
    batch, order = _scramble(tokens, heads, max_length)
    hidden = halves.decode(Step(batch, heads, Shard()))[order.argsort()[: len(tokens)]]
    logits = halves.find_logits(hidden.flip(0)).flip(0)
    if not (error := (logits - expected).norm() / expected.norm()) <= TOLERANCE:
        raise ModelError(
            f"a trial on our attention differs from its own by {error:.2g} of the logits' norm, so "
            "its tokens meet outside attention, or it takes positions from their order"
        )
    return hidden, logits


def _scramble(tokens: Tensor, heads: Heads, max_length: int) -> tuple[Batch, Tensor]:
    """The tokens shuffled in among another row's, which stand at the end of the context.

    A model that gives the same logits for this cannot tell chunks, trees or neighbours apart.
    """
    length = len(tokens)
    order = torch.randperm(2 * length, generator=torch.Generator().manual_seed(0))
    row, key = order // length, order % length
    places = Places(
        row=row,
        token=torch.cat([tokens, tokens.flip(0)])[order],
        position=key + row * (max_length - length),
        slot=order,
        num_visible=key + 1,
        tree_mask=key * 0,
        end=key + 1,
    )
    geometry = Geometry(*heads[:3], torch.float32, frozenset(heads.windows), length, 1)
    attention = PlainAttention(geometry, page_table=torch.tensor([[0], [1]]))
    columns = row, torch.arange(len(row)), key * 0 + 1, key, key * 0  # each token is a span
    work, load = attention.plan(Spans(*np.array(torch.stack(columns).tolist(), np.int32)), len(row))
    cache = geometry.new_cache(len(heads.windows), len(row), tokens.device)
    return Batch(places, attention.bind(torch.from_numpy(work), places, load), cache), order
