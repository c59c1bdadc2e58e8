"""Random draft heads in their published layouts, and their equations in plain torch.

Position i has token i + 1 and the feature of token i, as the heads' authors define it.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.models import save_model

EPS, THETA, NUM_HEADS, NUM_KV_HEADS = 1e-5, 5000.0, 4, 2
FIRST_LAYER, INDEX = "model.layers.0.", "model.safetensors.index.json"
NEXTN_FILE = "nextn_layer_parameters.safetensors"
LAYOUTS = {
    "eagle": {"architectures": ["LlamaForCausalLMEagle"]},
    "eagle-qwen": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "bias": True},
    "eagle3": {"architectures": ["LlamaForCausalLMEagle3"]},
    "eagle3-variants": {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]},
        "fc_norm": True,
        "norm_output": True,
    },
    "eagle3-speculators": {"speculators_config": {}, "norm_before_fc": True},
}


class Head:
    def __init__(self, folder, layout, model):
        """Saves a head for Transformers' `model`."""
        torch.manual_seed(1)
        self.layout, self.model, self.is_third = layout, model, layout.startswith("eagle3")
        self.algorithm = "EAGLE3" if self.is_third else "EAGLE"
        self.layer = "midlayer" if layout in ("eagle3", "eagle3-variants") else "layers.0"
        size, vocab_size = model.config.hidden_size, model.config.vocab_size
        self.tensors = {
            name: torch.randn(shape) * 1.5 * shape[1] ** -0.5
            if len(shape) == 2
            else 0.2 * torch.randn(shape) + ("norm" in name)
            for name, shape in self._list_shapes(size, vocab_size).items()
        }
        layer = {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "max_position_embeddings": 16,
            "hidden_size": size,
            "intermediate_size": 64,
            "vocab_size": vocab_size,
            "num_attention_heads": NUM_HEADS,
            "num_key_value_heads": NUM_KV_HEADS,
            "rms_norm_eps": EPS,
            "rope_theta": THETA,
        }
        fields = {"transformer_layer_config": layer} if "speculators" in layout else layer
        if self.is_third:
            fields["draft_vocab_size"] = num_ids = vocab_size - 4
            self.tensors["d2t"] = torch.randperm(vocab_size)[:num_ids].sort()[0] - torch.arange(
                num_ids
            )
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(fields | LAYOUTS[layout]))
        if layout == "eagle":
            torch.save(self.tensors, folder / "pytorch_model.bin")
        else:
            save_file(self.tensors, folder / "model.safetensors")

    def predict(self, known, drafts):
        """The logits after `known`, which the model has seen but for the last, and `drafts`."""
        states = self.model(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
        features = self._fuse([state[0] for state in states])
        for count in range(len(drafts) + 1):
            logits, outputs = self._run(torch.tensor(known[1:] + drafts[:count]), features)
            features = torch.cat([features, outputs[-1:]])
        return logits[-1]

    def _list_shapes(self, size, vocab_size):
        wide, kv_size = size * (1 + self.is_third), size // NUM_HEADS * NUM_KV_HEADS
        own = {"self_attn.q_proj": (size, wide), "self_attn.o_proj": (size, size)}
        own |= {f"self_attn.{kind}_proj": (kv_size, wide) for kind in "kv"}
        own |= {"mlp.gate_proj": (64, size), "mlp.up_proj": (64, size), "mlp.down_proj": (size, 64)}
        own |= {"post_attention_layernorm": (size,)}
        shapes = {"fc": (size, size + wide)}
        if self.is_third:
            own |= {"input_layernorm": (size,), "hidden_norm": (size,)}
            shapes |= {"norm": (size,), "lm_head": (vocab_size - 4, size)}
        if self.layout == "eagle3-variants":
            shapes |= {f"fc_norm.{index}": (size,) for index in range(3)}
        if self.layout == "eagle3-speculators":
            shapes |= {"input_norm": (3 * size,), "embed_tokens": (vocab_size, size)}
        shapes |= {f"{self.layer}.{name}": shape for name, shape in own.items()}
        biased = ["fc", *(f"layers.0.self_attn.{kind}_proj" for kind in "qkv")]
        biases = {f"{name}.bias": shapes[name][:1] for name in biased if "qwen" in self.layout}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | biases

    def _fuse(self, states):
        if not self.is_third:
            return states[-1]
        count = len(states) - 1
        if self.layout == "eagle3-variants":
            tapped = [self._norm(f"fc_norm.{i}", states[n]) for i, n in enumerate((1, 3, 4))]
        else:
            tapped = [states[n] for n in (2, count // 2, count - 3)]
        joint = torch.cat(tapped, dim=1)
        joint = self._norm("input_norm", joint) if "speculators" in self.layout else joint
        return self._linear("fc", joint)

    def _run(self, tokens, features):
        embedded = self.tensors.get("embed_tokens.weight", self.model.model.embed_tokens.weight)[
            tokens
        ]
        if self.is_third:
            normed = self._norm(f"{self.layer}.hidden_norm", features)
            inputs = torch.cat([self._norm(f"{self.layer}.input_layernorm", embedded), normed], 1)
            x = normed if "speculators" in self.layout else features
        else:
            x = inputs = self._linear("fc", torch.cat([embedded, features], dim=1))
        x = x + self._attend(inputs)
        h = self._norm(f"{self.layer}.post_attention_layernorm", x)
        gate, up = (self._linear(f"{self.layer}.mlp.{name}_proj", h) for name in ("gate", "up"))
        x = x + self._linear(f"{self.layer}.mlp.down_proj", F.silu(gate) * up)
        if not self.is_third:
            return self.model.lm_head(x), x
        normed = self._norm("norm", x)
        return self._linear("lm_head", normed), normed if self.layout == "eagle3-variants" else x

    def _attend(self, x):
        name, dim = f"{self.layer}.self_attn", self.model.config.hidden_size // NUM_HEADS
        q, k, v = (
            self._linear(f"{name}.{n}_proj", x).unflatten(1, (-1, dim)).transpose(0, 1)
            for n in "qkv"
        )
        angles = torch.arange(len(x))[:, None] * THETA ** (-torch.arange(0, dim, 2) / dim)
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (
            torch.view_as_real(torch.complex(*t.chunk(2, 2)) * turns).flatten(2) for t in (q, k)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self._linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[1:], self.tensors[f"{name}.weight"], EPS)


class NextN(Head):
    """Its layer is Transformers' own. Without a folder it joins the checkpoint of the model."""

    algorithm, is_third = "NEXTN", False

    def __init__(self, folder, model, model_folder):
        size, self.model = model.config.hidden_size, model
        shared = "vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads"
        fields = {name: getattr(model.config, name) for name in shared}
        fields |= {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        with TemporaryDirectory() as scratch:
            self._body = save_model(scratch, "deepseek", **fields).model
            saved = read_tensors(Path(scratch))
        self.tensors = {
            f"{name}.weight": 1 + 0.2 * torch.randn(size) for name in ("enorm", "hnorm")
        }
        self.tensors["eh_proj.weight"] = torch.randn(size, 2 * size) * size**-0.5
        own = self.tensors | {"shared_head.norm.weight": saved["model.norm.weight"]}
        own |= {n.removeprefix(FIRST_LAYER): t for n, t in saved.items() if FIRST_LAYER in n}
        config = json.loads((model_folder / "config.json").read_text())
        if folder:
            folder.mkdir()
            config |= {"num_hidden_layers": 1, "architectures": ["DeepseekV3ForCausalLMNextN"]}
            prefix, weight_map = FIRST_LAYER, {}
        else:
            folder, prefix = model_folder, f"model.layers.{model.config.num_hidden_layers}."
            weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
        save_file({prefix + name: tensor for name, tensor in own.items()}, folder / NEXTN_FILE)
        weight_map |= {prefix + name: NEXTN_FILE for name in own}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))

    def _run(self, tokens, features):
        eps, halves = (
            self.model.config.rms_norm_eps,
            (self.model.model.embed_tokens(tokens), features),
        )
        normed = [
            F.rms_norm(x, x.shape[1:], self.tensors[f"{name}.weight"], eps)
            for name, x in zip(("enorm", "hnorm"), halves, strict=True)
        ]
        x = self._body(inputs_embeds=self._linear("eh_proj", torch.cat(normed, 1))[None])[0][0]
        return self.model.lm_head(x), x


def read_tensors(folder):
    return {
        n: t.clone() for path in folder.glob("*.safetensors") for n, t in load_file(path).items()
    }
