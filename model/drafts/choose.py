"""Which head a folder holds."""

from dataclasses import replace
from pathlib import Path

from model.batch import FINAL
from model.build import Model, start_weights
from model.checkpoint import Checkpoint
from model.config import ModelConfig
from model.config_file import load_model_config
from model.drafts.eagle import Eagle
from model.drafts.eagle3 import Eagle3
from model.drafts.head import DraftHead
from model.drafts.nextn import NextN
from model.drafts.source import fit_to_model, open_head
from model.drafts.stored_nextn import name_nextn_layer, spare_plain_nextn
from model.errors import ModelError
from model.quantization import find_settings
from model.sharding import Shard
from model.source import read_fields
from model.weights import Weights

EAGLE3_TENSORS = "midlayer.hidden_norm.weight", "layers.0.hidden_norm.weight"


def build_head(
    model: Model,
    model_weights: Weights,
    shard: Shard,
    folder: Path | None,
    is_third: bool,
    load_format: str,
) -> tuple[DraftHead, Weights]:
    """The head, and the weights in which its own are declared: the model's, without a folder."""
    if not folder:
        if is_third or not getattr(model.config.source, "num_nextn_predict_layers", 0):
            raise ModelError("it needs a head for this model as --speculative-draft-model-path")
        return _build_nextn(model_weights, model.config, model, shard), model_weights
    head: DraftHead
    if not is_third and "kv_lora_rank" in read_fields(folder / "config.json", {}):
        config = fit_to_model(load_model_config(folder), model.config)
        if not (config.quantization or find_settings(model.config.source.to_dict())):
            config = replace(config, quantization=model.config.quantization)  # that of the flag
        if load_format != "dummy":
            config = spare_plain_nextn(config, Checkpoint(folder, load_format))
        weights = start_weights(config, model_weights.device)
        head = _build_nextn(weights, replace(config, ep_size=model.config.ep_size), model, shard)
    else:
        source = open_head(folder, model.config, load_format)
        if source.checkpoint and any(map(source.has, EAGLE3_TENSORS)) != is_third:
            other = "EAGLE" if is_third else "EAGLE3"
            raise ModelError(
                f"{folder} is another kind of head; try --speculative-algorithm {other}"
            )
        weights = start_weights(source.config, model_weights.device)
        head = (Eagle3 if is_third else Eagle)(weights, source, model, shard)
    is_as_wide = head.config.hidden_size == model.config.hidden_size or head.taps != (FINAL,)
    if head.config.vocab_size != model.config.vocab_size or not is_as_wide:
        raise ModelError(f"{folder} has another model's vocabulary or width")
    return head, weights


def _build_nextn(weights: Weights, config: ModelConfig, model: Model, shard: Shard) -> NextN:
    return NextN(weights, replace(config, windows=(0,)), name_nextn_layer(config), model, shard)
