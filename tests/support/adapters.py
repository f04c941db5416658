"""Random LoRA adapters in PEFT's format, and the checkpoints that merging them gives."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

PROJECTIONS = (
    r"layers\.\d+\.(?!.*\.experts\.)(?!.*kv_b_proj).*(_proj|_mqa|linear_attn|linear_mlp|in_proj_\w+|expert_gate)"
)


def save_adapter(model_folder, folder, *, seed=0, rank=4, targets=PROJECTIONS, **config):
    """Returns what it adds to each weight, before scaling."""
    random, tensors, deltas = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in load_file(model_folder / "model.safetensors").items():
        if name.endswith(".weight") and re.search(f"(?:{targets})$", module := name.removesuffix(".weight")):
            a = torch.randn(rank, weight.shape[1], generator=random) / weight.shape[1] ** 0.5
            b = torch.randn(weight.shape[0], rank, generator=random) / 8
            tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            deltas[name] = b @ a
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank} | config)
    )
    return deltas


def save_merged(model_folder, folder, deltas, scale=lambda name: 1):
    shutil.copytree(model_folder, folder)
    tensors = load_file(model_folder / "model.safetensors")
    save_file(tensors | {n: tensors[n] + scale(n) * delta for n, delta in deltas.items()}, folder / "model.safetensors")
    return folder
