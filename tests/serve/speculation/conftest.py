"""A model with so few tokens that random drafts are often right, and every kind of draft for it."""

from functools import cache
from typing import NamedTuple

import pytest
import torch

from tests.heads import Head, NextN
from tests.models import save_model

VOCAB_SIZE = 24


class Pair(NamedTuple):
    folder: object
    model: object
    options: dict  # that choose the drafter
    predict: object  # the draft's logits after some known tokens and some drafts
    token_ids: list = tuple(range(VOCAB_SIZE))


@pytest.fixture(scope="package")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_model(folder, "qwen2", vocab_size=VOCAB_SIZE, hidden_size=48, num_hidden_layers=7)

    @cache
    def make(kind):
        if kind == "ngram":
            return Pair(folder, model, {"speculative_algorithm": "NGRAM"}, None)
        path = tmp_path_factory.mktemp("draft") / kind
        options = {"speculative_draft_model_path": str(path)}
        if kind == "standalone":  # with a window, and a context that the requests outgrow
            small = save_model(path, "mistral", vocab_size=VOCAB_SIZE, max_position_embeddings=16)

            def predict(known, drafts):
                return small(torch.tensor([known + drafts])).logits[0, -1]

            return Pair(folder, model, options | {"speculative_algorithm": "STANDALONE"}, predict)
        if kind.startswith("nextn"):
            deepseek = save_model(own := path.parent / "model", "deepseek", vocab_size=VOCAB_SIZE)
            head = NextN(None if kind == "nextn-inside" else path, deepseek, own)
            options = {"speculative_algorithm": "NEXTN"} | ({} if "inside" in kind else options)
            return Pair(own, deepseek, options, head.predict)
        head = Head(path, kind, model)
        pair = Pair(
            folder, model, options | {"speculative_algorithm": head.algorithm}, head.predict
        )
        if head.is_third:
            return pair._replace(
                token_ids=[i + d for i, d in enumerate(head.tensors["d2t"].tolist())]
            )
        return pair

    return make
