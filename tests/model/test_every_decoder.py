"""Each of Transformers' causal models is refused, or gives Transformers' own logprobs."""

from contextlib import suppress

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from model.errors import ModelError
from model.families import FAMILIES
from tests.models import SMALL, reference_logprobs, save_random, worst_error
from tests.offline import Offline, greedy, random_prompts

MAX_WEIGHTS = 30_000_000
# Of these, a config gets the ones that it has.
SIZES = SMALL | {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim"], 48),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "head_dim"], 16),
    "num_experts_per_tok": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "rotary_dim": 8,
    "pad_token_id": 0,
    "word_embed_proj_dim": 96,
}
IN_THE_QUICK_SET = {"apertus", "granitemoe"}  # with a stored scalar, and with stacked experts
CASES = [
    pytest.param(kind, marks=() if kind in IN_THE_QUICK_SET else pytest.mark.slow)
    for kind, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
    if architecture not in FAMILIES
]


def save_small(folder, kind):
    """Skips a model that fails in Transformers itself at these sizes."""
    with suppress(Exception):
        default = transformers.AutoConfig.for_model(kind)
        sizes = {name: size for name, size in SIZES.items() if hasattr(default, name)}
        if hasattr(default, "kv_lora_rank"):
            sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        if isinstance(getattr(type(default), "head_dim", None), property):
            del sizes["head_dim"]
        config = type(default)(**sizes)
        with torch.device("meta"):
            num_weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if num_weights <= MAX_WEIGHTS:
            model = save_random(folder, config)
            if reference_logprobs(model, [1, 2, 3], [4]).isfinite().all():
                return model
    pytest.skip("it cannot be made small")


@pytest.mark.parametrize("kind", CASES)
def test_a_decoder_is_served_rightly_or_refused(tmp_path, kind):
    reference = save_small(tmp_path, kind)
    for num_ranks in (1, 2):
        try:
            engine = Offline(tmp_path, chunked_prefill_size=23, page_size=4, num_ranks=num_ranks)
        except ModelError as error:
            assert kind not in IN_THE_QUICK_SET
            pytest.xfail(str(error))
        replies = engine.generate(random_prompts([3, 40]), greedy(4))
        assert max(worst_error(reference, reply) for reply in replies) < 1e-3
