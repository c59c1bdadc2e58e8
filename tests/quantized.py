"""Writes checkpoints in each quantized format, by rounding to nearest.

A packer takes a float32 matrix, and returns its stored tensors and the matrix that they stand for.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each nibble


def pack_fp8(weight, block=None, scale_name="weight_scale"):
    """Without a block there is one scale. A size of None spans the matrix."""
    sizes = [size or whole for size, whole in zip(block or (None, None), weight.shape, strict=True)]
    scales = F.max_pool2d(weight.abs()[None], sizes, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, scale_name: scales if block else scales[0]}, values.float() * spread


def round_to_4_bits(weight, groups):
    """Values [inputs, outputs], zero points and scales [groups, outputs], and their meaning."""
    columns = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1) for part in columns]).clamp(max=0)
    high = torch.stack([part.amax(1) for part in columns]).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-5).half()
    zeros = (-low / scales).round().clamp(0, 15).int()
    values = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 15).int()
    return values, zeros, scales, ((values - zeros[groups]) * scales[groups].float()).T


def pack_words(values, order=range(8)):
    return sum(values[:, index::8] << 4 * nibble for nibble, index in enumerate(order))


def pack_awq(weight, group_size):
    groups = torch.arange(weight.shape[1]) // group_size
    values, zeros, scales, meaning = round_to_4_bits(weight, groups)
    words = {"qweight": pack_words(values, AWQ_ORDER), "qzeros": pack_words(zeros, AWQ_ORDER)}
    return words | {"scales": scales}, meaning


def pack_gptq(weight, group_size, desc_act=False, version=1):
    num_inputs = weight.shape[1]
    shuffled = torch.randperm(num_inputs, generator=torch.Generator().manual_seed(num_inputs))
    groups = (shuffled if desc_act else torch.arange(num_inputs)) // (group_size or num_inputs)
    values, zeros, scales, meaning = round_to_4_bits(weight, groups)
    zeros = pack_words(zeros) - (0x11111111 if version == 1 else 0)
    words = {"qweight": pack_words(values.T).T, "qzeros": zeros}
    return words | {"scales": scales, "g_idx": groups.int()}, meaning


INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def compressed(strategy, **more):
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": INPUTS}
        },
        "ignore": ["lm_head"],
    }


def gptq(group_size, **more):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, **more}


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
# The quantization_config and the packer.
FORMATS = {
    "fp8-block": (
        FP8 | {"weight_block_size": [128, 128]},
        partial(pack_fp8, block=(128, 128), scale_name="weight_scale_inv"),
    ),
    "fp8-tensor": (FP8, pack_fp8),
    "compressed-tensor": (compressed("tensor"), pack_fp8),
    "compressed-channel": (compressed("channel"), partial(pack_fp8, block=(1, None))),
    "compressed-block": (
        compressed("block", block_structure=[32, 64]),
        partial(pack_fp8, block=(32, 64)),
    ),
    "awq": (AWQ | {"group_size": 128}, partial(pack_awq, group_size=128)),
    "gptq": (gptq(128), partial(pack_gptq, group_size=128)),
    "gptq-rows": (gptq(-1, desc_act=True), partial(pack_gptq, group_size=None)),
    "gptq-v2-reordered": (
        gptq(32, desc_act=True, checkpoint_format="gptq_v2"),
        partial(pack_gptq, group_size=32, desc_act=True, version=2),
    ),
}


def is_projection(module):
    return ".layers." in module and not module.endswith(
        (".gate", "eh_proj", "embed_tokens", "head")
    )


def pack_tensors(tensors, pack, chooses=is_projection):
    """What to store, and the float tensors that it stands for."""
    stored, meanings = {}, dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and chooses(module):
            parts, meanings[name] = pack(tensor.float())
            stored |= {f"{module}.{part}": value.contiguous() for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored, {name: tensor.contiguous() for name, tensor in meanings.items()}


def quantize_folder(source, target, settings, pack, chooses=is_projection):
    """Write `source`'s model to `target` quantized, and round `source`'s own weights to match."""
    target.mkdir(exist_ok=True)
    stored = {}
    for path in source.glob("*.safetensors"):
        own, meanings = pack_tensors(load_file(path), pack, chooses)
        stored |= {name: tensor.clone() for name, tensor in own.items()}
        save_file({name: t.clone() for name, t in meanings.items()}, path, {"format": "pt"})
    save_file(stored, target / "model.safetensors")
    for path in source.glob("tokenizer*"):
        (target / path.name).write_bytes(path.read_bytes())
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (target / "config.json").write_text(json.dumps(config))
