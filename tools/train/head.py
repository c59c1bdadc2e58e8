"""An EAGLE head in its published layout, built from the layers of Transformers and not ours."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaModel

from tools.train.common import DEVICE, autocast, cut_windows, fit, read_sources

LENGTH = 128
SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_parameters"),
)


class Head(nn.Module):
    def __init__(self, model_config: Any) -> None:
        super().__init__()
        shared = {name: getattr(model_config, name) for name in SHARED_FIELDS}
        config = LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLMEagle"], **shared)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.body = body = LlamaModel(config)
        body.embed_tokens = body.norm = body.layers[0].input_layernorm = nn.Identity()

    def forward(self, embedded: Tensor, features: Tensor) -> Tensor:
        inputs = self.fc(torch.cat([embedded, features], dim=-1)).float()
        return self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state


def train_head(
    model_path: str, folder: Path, num_tokens: int, num_steps: int, batch_size: int
) -> None:
    """The head learns the model's next hidden state, and the distribution that follows from it."""
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    model = model.to(DEVICE).requires_grad_(False)
    texts = AutoTokenizer.from_pretrained(model_path)(read_sources(), verbose=False).input_ids
    windows = cut_windows(texts, LENGTH)[: max(num_tokens // LENGTH, 1)]
    with autocast():
        batches = tqdm(windows.split(batch_size), desc="Reading")
        states = torch.cat([model.model(tokens).last_hidden_state for tokens in batches])
    head, embed = Head(model.config).to(DEVICE), model.get_input_embeddings()
    # Both halves of the input start at unit size. The scales go into `fc` at the end.
    scales = torch.stack([embed.weight.std(), states.std()])

    def find_loss() -> Tensor:
        chosen = torch.randint(len(windows), (batch_size,))
        tokens, features = windows[chosen], states[chosen]
        guesses = scales[1] * head(embed(tokens[:, 1:]) / scales[0], features[:, :-1] / scales[1])
        logits, wanted = (model.lm_head(own).flatten(0, 1) for own in (guesses, features[:, 1:]))
        distance = F.smooth_l1_loss(guesses / scales[1], features[:, 1:] / scales[1])
        return F.cross_entropy(logits, wanted.softmax(dim=1)) + 5 * distance

    fit(head, find_loss, num_steps)
    head.body.config.save_pretrained(folder)
    save_file(_export(head, *scales.tolist()), folder / "model.safetensors")


def _export(head: Head, embedding_scale: float, feature_scale: float) -> dict[str, Tensor]:
    """The same function on unscaled inputs, with the whole residual stream scaled to match."""
    of_embedding, of_feature = head.fc.weight.detach().chunk(2, dim=1)
    tensors = {
        "fc.weight": torch.cat([of_embedding * feature_scale / embedding_scale, of_feature], 1)
    }
    for name, tensor in head.body.state_dict().items():
        reads_stream = any(f"{kind}_proj" in name for kind in "qkv") and "self_attn" in name
        writes_stream = "o_proj" in name or "down_proj" in name
        tensors[name] = tensor * feature_scale ** (writes_stream - reads_stream)
    return tensors
