"""From the --speculative flags to a drafter."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from model.build import Model, build_model, count_activations, find_geometry, start_weights
from model.checkpoint import Checkpoint
from model.config import ModelConfig, load_model_config
from model.drafts.choose import build_head
from model.drafts.source import fit_to_model
from model.errors import ModelError
from model.sharding import Shard
from model.stored import check_has_nextn, fit_to_checkpoint
from model.weights import Weights
from ops.attention.interface import Geometry
from ops.tables import MAX_TREE_WIDTH
from serve.config import Config, flag_of
from serve.download import find_draft_folder
from serve.runner.drafters.eagle import EagleDrafter
from serve.runner.drafters.interface import NO_DRAFTS, Recipe, TreeShape
from serve.runner.drafters.ngram import NgramDrafter
from serve.runner.drafters.standalone import StandaloneDrafter

log = logging.getLogger(__name__)

OPTIONS = tuple(
    f"speculative_{name}"
    for name in ("draft_model_path", "num_steps", "eagle_topk", "num_draft_tokens")
)
NGRAM_DEPTH, MODEL_DEPTH = 15, 4  # by default


class Setting(NamedTuple):
    """The model to draft for, whose weights are declared."""

    config: Config
    model: Model
    weights: Weights
    folder: Path
    shard: Shard


def choose_recipe(setting: Setting) -> Recipe:
    config = setting.config
    algorithm = config.speculative_algorithm or "NGRAM"
    if config.speculative_draft_model_path and not config.speculative_algorithm:
        raise ModelError("--speculative-draft-model-path needs a --speculative-algorithm")
    if algorithm == "NONE":
        if given := [flag_of(name) for name in OPTIONS if getattr(config, name)]:
            log.info("Speculation is off, so these have no effect: %s", ", ".join(given))
        return NO_DRAFTS
    try:
        recipe = RECIPES[algorithm](setting)
    except ModelError as error:
        raise ModelError(f"cannot draft with {algorithm}: {error}") from error
    log.info(
        "Drafting with %s. At most: %d drafts in a row, %d after a token, %d tokens in a tree",
        algorithm, *recipe.shape,
    )  # fmt: skip
    return recipe if recipe.shape.width > 1 else NO_DRAFTS


def choose_shape(config: Config, default_depth: int, *models: ModelConfig) -> TreeShape:
    """The largest tree within the flags, which are upper bounds, and within the kernels' limits."""
    width, branches = config.speculative_num_draft_tokens, config.speculative_eagle_topk or 1
    depth = min(config.speculative_num_steps or width or default_depth, MAX_TREE_WIDTH)
    # A window is measured in keys, which inside a tree are not positions.
    windows = [window for model in models for window in model.windows if window]
    num_nodes = sum(branches**level for level in range(depth + 1))
    width = min(width or 1 + depth * branches, num_nodes, MAX_TREE_WIDTH, *windows)
    return TreeShape(min(depth, width - 1), min(branches, max(width - 1, 1)), width)


def _ngram(setting: Setting) -> Recipe:
    if setting.config.speculative_draft_model_path:
        raise ModelError("it takes no --speculative-draft-model-path")
    chain = replace(setting.config, speculative_eagle_topk=1)
    return Recipe(choose_shape(chain, NGRAM_DEPTH, setting.model.config), NgramDrafter)


def _standalone(setting: Setting) -> Recipe:
    config, target = setting.config, setting.model.config
    if not (folder := find_draft_folder(config, may_download=False)):
        raise ModelError("it needs a smaller model as --speculative-draft-model-path")
    _check_same_tokens(setting.folder, folder)
    own = load_model_config(folder, trust_remote_code=config.trust_remote_code)
    if config.load_format != "dummy":
        own = fit_to_checkpoint(own, Checkpoint(folder, config.load_format))
    own = fit_to_model(own, target)
    weights = start_weights(own, setting.weights.device)
    model = build_model(weights, own, setting.shard)
    recipe, geometry = _size_up(setting, own)
    build = partial(
        StandaloneDrafter,
        shape=recipe.shape,
        geometry=geometry,
        model=model,
        vocab_size=target.vocab_size,
    )
    return recipe._replace(build=build, weights={folder: weights}, fits_graphs=model.fits_graphs)


def _eagle(setting: Setting, is_third: bool = False) -> Recipe:
    config, model, weights, model_folder, shard = setting
    folder = find_draft_folder(config, may_download=False)
    folder = None if folder == model_folder else folder
    head, own_weights = build_head(model, weights, shard, folder, is_third, config.load_format)
    if not folder and config.load_format != "dummy":
        check_has_nextn(model.config, Checkpoint(model_folder, config.load_format))
    recipe, geometry = _size_up(setting, head.config)
    feature_bytes = head.config.hidden_size * head.config.dtype.itemsize
    return recipe._replace(
        build=partial(EagleDrafter, shape=recipe.shape, geometry=geometry, head=head),
        weights={folder: own_weights} if folder else {},
        page_bytes=recipe.page_bytes + feature_bytes,
        token_bytes=recipe.token_bytes + (6 + 2 * len(head.taps)) * feature_bytes,
    )


def _size_up(setting: Setting, own: ModelConfig) -> tuple[Recipe, Geometry]:
    """What any draft model needs."""
    config, shard = setting.config, setting.shard
    shape = choose_shape(config, MODEL_DEPTH, setting.model.config, own)
    geometry = find_geometry(own, shard, config.page_size, shape.width)
    geometry = geometry._replace(is_invariant=False)  # drafts cannot change the output
    recipe = NO_DRAFTS._replace(
        shape=shape,
        page_bytes=config.page_size * own.num_layers * geometry.slot_bytes,
        token_bytes=count_activations(own, geometry, shard) * own.dtype.itemsize,
    )
    return recipe, geometry


def _check_same_tokens(*folders: Path) -> None:
    paths = [folder / "tokenizer.json" for folder in folders]
    if all(path.exists() for path in paths):
        ours, theirs = (Tokenizer.from_file(str(path)).get_vocab(False) for path in paths)
        if ours != theirs:
            raise ModelError("the draft's tokenizer is not the model's; use one of its own family")


RECIPES: dict[str, Callable[[Setting], Recipe]] = {
    "NGRAM": _ngram,
    "STANDALONE": _standalone,
    "EAGLE": _eagle,
    "NEXTN": _eagle,
    "EAGLE3": partial(_eagle, is_third=True),
}
