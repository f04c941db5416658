"""The models that are timed: published ones, and a few layers at a larger model's real shapes, with random weights."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.peer_tools import PEERS
from benchmarks.workloads import smol

_COMMON = {
    "hidden_size": 2048,
    "num_experts_per_tok": 8,
    "vocab_size": 49152,  # SmolLM2's, whose tokenizer they take
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
RANDOM = {
    # Three layers of Qwen3-30B-A3B.
    "moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    # Four layers of Qwen3.5-35B-A3B, of which three are gated delta nets, with a quarter of its experts.
    "hybrid": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 64,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
}
PUBLISHED = {"360M": smol("360M"), "1.7B": smol("1.7B"), "3B": "HuggingFaceTB/SmolLM3-3B"}
NAMES = [*PUBLISHED, *RANDOM]


def model_named(name: str) -> str:
    """A Hub id, or a folder, which is written the first time."""
    if name in PUBLISHED:
        return PUBLISHED[name]
    folder = PEERS / f"random-{name}"
    if not (folder / "tokenizer.json").exists():
        _write_random(_COMMON | RANDOM[name], folder)
    return str(folder)


def _write_random(settings: dict[str, object], folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in ("tokenizer_config.json", "tokenizer.json"):
        shutil.copyfile(hf_hub_download(smol("135M"), file), folder / file)
