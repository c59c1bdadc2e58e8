"""Which head a folder holds."""

from pathlib import Path

from model.build import Model, start_weights
from model.drafts.eagle import Eagle
from model.drafts.eagle3 import Eagle3
from model.drafts.head import FINAL, DraftHead
from model.drafts.source import open_head
from model.errors import ModelError
from model.sharding import Shard
from model.weights import Weights


def build_head(
    model: Model,
    model_weights: Weights,
    shard: Shard,
    folder: Path | None,
    is_third: bool,
    has_weights: bool,
) -> tuple[DraftHead, Weights]:
    """The head, and the weights in which its own are declared."""
    if not folder:
        raise ModelError("it needs a head for this model as --speculative-draft-model-path")
    source = open_head(folder, model.config, has_weights)
    norms = "midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight"
    if source.checkpoint and any(map(source.has, norms)) != is_third:
        advice = "EAGLE" if is_third else "EAGLE3"
        raise ModelError(f"{folder} is another kind of head; try --speculative-algorithm {advice}")
    weights = start_weights(source.config, model_weights.device)
    head = (Eagle3 if is_third else Eagle)(weights, source, model, shard)
    is_as_wide = source.config.hidden_size == model.config.hidden_size or head.taps != (FINAL,)
    if source.config.vocab_size != model.config.vocab_size or not is_as_wide:
        raise ModelError(f"{folder} has another model's vocabulary or width")
    return head, weights
