"""Small random checkpoints, saved by Transformers, and its verdict on an engine's output."""

import torch
import transformers
from tokenizers import Tokenizer, models

SMALL = {
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# Qwen2.5-7B's layers.
WIDE = {
    "vocab_size": 16384,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
}


def scaled(**rope):
    return {"rope_parameters": {"rope_theta": 500.0, "factor": 4.0, **rope}}


DEEPSEEK = {
    "num_key_value_heads": 6,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
}
DEEPSEEK_YARN = scaled(
    rope_type="yarn", original_max_position_embeddings=128, mscale=0.7, mscale_all_dim=1.0
)
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}

FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-linear": ("Llama", scaled(rope_type="linear")),
    "llama-dynamic": ("Llama", scaled(rope_type="dynamic")),
    "llama-yarn": ("Llama", scaled(rope_type="yarn", original_max_position_embeddings=128)),
    "llama3": (
        "Llama",
        scaled(
            rope_type="llama3",
            original_max_position_embeddings=64,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
        ),
    ),
    "mistral": ("Mistral", {"sliding_window": 24}),
    "qwen2": ("Qwen2", {}),
    "qwen2-windows": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3-moe": ("Qwen3Moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-sparse": (
        "Qwen3Moe",
        QWEN_EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "sliding_window": 24}),
    "deepseek": ("DeepseekV3", DEEPSEEK | DEEPSEEK_YARN),
    "deepseek-plain-queries": (
        "DeepseekV3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"n_shared_experts": 2, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-2},
    ),
    # These run on Transformers' layers.
    "phi": ("Phi", {}),
    "gemma3": (
        "Gemma3Text",
        {"head_dim": 20, "sliding_window": 24, "final_logit_softcapping": 5.0}
        | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 64},
    ),
    "qwen2-moe": ("Qwen2Moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
}


def save_model(folder, family, device="cpu", dtype=torch.float32, **fields):
    """Save a model in several shards, and return it in float32.

    No weight keeps a neutral value, and attention is sharp enough for positions to matter.
    """
    name, own_fields = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(**SMALL | own_fields | fields)
    return save_random(folder, config, device, dtype)


def save_random(folder, config, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight_name, weight in model.named_parameters():
        if weight.dim() >= 2:
            weight.normal_(std=1.5 * weight.shape[-1] ** -0.5)
        else:
            weight.normal_(mean=float(weight_name.endswith("norm.weight")), std=0.2)
        weight.data = weight.to(dtype)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    model.save_pretrained(folder, max_shard_size=model.get_memory_footprint() // 3)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.float()


def reference_logprobs(model, prompt, output):
    """[len(output), vocab_size]: the distribution from which each output token came."""
    tokens = torch.tensor([[*prompt, *output[:-1]]], device=model.device)
    with torch.inference_mode():
        return model(tokens, logits_to_keep=len(output)).logits[0].log_softmax(dim=1).cpu()


def worst_error(model, reply):
    """Over the logprobs of a reply's tokens and of their top alternatives."""
    expected = reference_logprobs(model, reply.prompt, reply.tokens)
    errors = [
        logprob - row[token]
        for row, chosen, logprobs in zip(
            expected.numpy(), reply.tokens, reply.logprobs, strict=True
        )
        for token, logprob in [(chosen, logprobs.chosen), *logprobs.top]
    ]
    return torch.tensor(errors).abs().max().item()
