"""A small Llama that continues Python, for a machine that can download no model."""

from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tools.train.common import DEVICE, cut_windows, fit, read_sources

END, HEAD_DIM, LENGTH = "<|endoftext|>", 32, 128


def train_model(folder: Path, width: int, num_layers: int, num_steps: int, batch_size: int) -> None:
    texts, pieces = read_sources(), ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 1024, special_tokens=[END], show_progress=False)
    windows = cut_windows((encoding.ids for encoding in pieces.encode_batch(texts)), LENGTH)
    config = LlamaConfig(
        vocab_size=pieces.get_vocab_size(),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=num_layers,
        num_attention_heads=width // HEAD_DIM,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config).to(DEVICE)

    def find_loss() -> torch.Tensor:
        tokens = windows[torch.randint(len(windows), (batch_size,))]
        return model(tokens, labels=tokens).loss

    fit(model, find_loss, num_steps)
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token=END).save_pretrained(
        folder
    )
