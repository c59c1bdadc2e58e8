"""Transformers as the judge of answers, and as the maker of a model when none is given."""

from pathlib import Path

import torch
import transformers

from serve.download import cap_hub_timeout
from tools.bench.shape import word_tokenizer
from tools.soak.traffic import Answer

TOLERANCES = {"float32": 0.002, "float16": 0.07, "bfloat16": 0.5}  # of a logprob


def save_random_model(folder: Path) -> None:
    """Two layers, with weights so large that a wrong key or position changes the output."""
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = word_tokenizer(config.vocab_size)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


class Reference:
    """Computes in float32, on the weights as the server has rounded them."""

    def __init__(self, model_path: str, dtype: str, device: str) -> None:
        cap_hub_timeout()
        model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype)
        self._model = model.to(device, torch.float32)

    @torch.inference_mode()
    def measure_error(self, answer: Answer) -> float:
        """The worst error in a token's logprob, or by which a greedy token missed the best."""
        inputs = torch.tensor([answer.prompt + answer.tokens[:-1]], device=self._model.device)
        logits = self._model(inputs, logits_to_keep=len(answer.tokens)).logits[0]
        logprobs = logits.log_softmax(dim=1).cpu()
        expected = logprobs[range(len(answer.tokens)), answer.tokens]
        errors = (expected - torch.tensor(answer.logprobs)).abs()
        if answer.is_greedy:  # both tokens' logprobs may be off, in opposite directions
            errors = errors.maximum((logprobs.amax(dim=1) - expected) / 2)
        return errors.max().item()
