import pytest
import torch

from model.build import start_weights
from model.config_file import load_model_config
from model.errors import ModelError
from tests.drafter import ScriptedDrafter
from tests.models import save_model, worst_error
from tests.offline import Offline, greedy, random_prompts

FP8 = {"kv_cache_dtype": "fp8_e4m3", "page_size": 4, "max_running_requests": 2}


def round_what_is_cached(reference, monkeypatch):
    from transformers import DynamicCache

    def update(cache, keys, values, *args, update=DynamicCache.update, **kwargs):
        rounded = (x.clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in (keys, values))
        return update(cache, *rounded, *args, **kwargs)

    monkeypatch.setattr(DynamicCache, "update", update)
    return reference


@pytest.mark.parametrize("family", ["qwen2", "deepseek"])
def test_it_is_the_model_with_its_cache_rounded(
    tmp_path, device, monkeypatch, random_widths, family
):
    """With one layer, so that a value which rounds the other way does not spread."""
    reference = save_model(tmp_path, family, num_hidden_layers=1)
    prompts = random_prompts([3, 50])
    plain = Offline(tmp_path, **FP8).generate(prompts, greedy(12))
    recipe = ScriptedDrafter.recipe([reply.prompt + reply.tokens for reply in plain], 320)
    engine = Offline(tmp_path, device, recipe, chunked_prefill_size=23, **FP8)

    replies = engine.generate(prompts, greedy(12))

    assert engine.runner.cache.dtype == torch.float8_e4m3fn
    assert max(count for reply in replies for count in reply.yields) > 2
    assert max(worst_error(reference, reply) for reply in replies) > 0.03
    rounded = round_what_is_cached(reference, monkeypatch)
    assert max(worst_error(rounded, reply) for reply in replies) < 0.01


def test_ampere_is_refused(tmp_path, monkeypatch):
    save_model(tmp_path, "qwen2")
    config = load_model_config(tmp_path, kv_cache_dtype="fp8_e4m3")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with pytest.raises(ModelError, match="fp8_e4m3 needs a GPU that converts FP8"):
        start_weights(config, torch.device("cuda"))
