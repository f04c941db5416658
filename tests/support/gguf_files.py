"""Writes the tiny models as GGUF files, with the `gguf` package, in the form that llama.cpp's converter gives them.

model = build_for_gguf("qwen3", tmp_path)
file = write_model(model, tmp_path / "model.gguf", types=lambda name: "Q4_K")
"""

import json
import re
from functools import partial

import gguf
import numpy as np
import torch

from tests.support import tiny_tokenizer
from tests.support.tiny_models import CONTEXT, build
from tonnage.kernels.weight_tiles import random_blocks
from tonnage.spec.weights.formats import GGML_BLOCKS, Ggml

_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": CONTEXT // 16}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
# For each tiny model: llama.cpp's architecture, and settings in place of those that a file cannot hold.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False}),
    "mistral3": ("mistral3", {}),
    "ministral3": ("mistral3", {}),
    "mixtral": ("llama", {}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "rope_parameters": _YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", {"num_hidden_layers": 2, "decoder_sparse_step": 1, "mlp_only_layers": []}),
    "qwen3_next": ("qwen3next", {"mlp_only_layers": []}),
    "qwen3_5": ("qwen35", {"linear_num_value_heads": 6}),
    "qwen3_5_moe_vision": ("qwen35moe", {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": ("gemma3", {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "gemma4": ("gemma4", {}),
    "gemma4_moe": ("gemma4", {}),
    "gpt_oss": ("gpt-oss", {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}),
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_RENAMED = {  # before the package's table of names
    r"\.language_model\.": ".",
    r"\.dt_bias$": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
}
_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def build_for_gguf(name, folder, **settings):
    model = build(name, folder / "original", **FAMILIES[name][1] | settings)
    model.architecture = FAMILIES[name][0]
    return model


def write_model(model, path, types=lambda name: "F32", change=lambda metadata, tensors: None, **options):
    """`types` gives each matrix's by its name. `model.reference` takes on the weights that the file stands for."""
    config = model.config.get("text_config") or model.config
    metadata, tensors = _metadata(model.architecture, config) | byte_level_vocabulary(), _rope_divisors(model, config)
    random = np.random.default_rng(0)
    for source, tensor in model.reference.state_dict().items():
        is_tied_head = source == "lm_head.weight" and model.config.get("tie_word_embeddings", True)
        if is_tied_head or re.search("vision|visual|projector", source):
            continue
        for name, convert in _conversions(model.architecture, config, source):
            values = convert(tensor).contiguous().numpy()
            is_matrix = values.ndim > 1 and name.endswith(".weight") and not re.search("conv1d|ffn_gate_inp", name)
            kind = types(name) if is_matrix else "F32"
            tensors[name] = (_quantized(values, kind, random), kind)
            if kind != "F32":
                places = convert(torch.arange(tensor.numel()).reshape(tensor.shape))
                held = gguf.dequantize(tensors[name][0], gguf.GGMLQuantizationType[kind])
                tensor.view(-1)[places] = torch.from_numpy(held)
    change(metadata, tensors)
    return write_file(path, metadata, tensors, **options)


def write_file(path, metadata, tensors, **options):
    """Each tensor is its data and its type's name. Returns the first file, if `options` split the model."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def byte_level_vocabulary():
    """The keys of `tiny_tokenizer.byte_level`."""
    model = json.loads(tiny_tokenizer.byte_level().backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": [" ".join(pair) for pair in model["merges"]]}
    keys |= {"token_type": [3 if index <= tiny_tokenizer.START else 1 for index in range(len(tokens))]}
    keys |= {"bos_token_id": tiny_tokenizer.BOS, "eos_token_id": tiny_tokenizer.EOS, "add_bos_token": True}
    template = {"tokenizer.chat_template": tiny_tokenizer.CHAT_TEMPLATE}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _quantized(values, kind, random):
    """The package cannot quantize to most types, so those get random blocks of about the same size."""
    if kind.lower() not in GGML_BLOCKS:
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).copy()
    *others, columns = values.shape
    blocks = random_blocks(Ggml(kind.lower()), random, values.size // columns, columns, float(values.std()))
    return blocks.reshape(*others, -1)


def _metadata(architecture, config):
    keys = {key: next(filter(None, map(config.get, names.split())), None) for key, names in _KEYS.items()}
    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
        keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if architecture.startswith(("gemma", "gpt-oss")):
        keys["attention.sliding_window"] = config["sliding_window"]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if keys["ssm.conv_kernel"]:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if architecture == "gemma4":
        keys |= _gemma4_metadata(config)
    own = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": architecture} | own


def _gemma4_metadata(config):
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    full = config | next(iter(config["per_layer_config"].values()))
    first_wide = len(sliding) - config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [(config if each else full)["num_key_value_heads"] for each in sliding],
        "feed_forward_length": [config["intermediate_size"] * (1 + (i >= first_wide)) for i in range(len(sliding))],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), full["head_dim"]),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), config["head_dim"]),
    }


def _rope_divisors(model, config):
    if model.architecture == "gemma4":
        frequencies = model.reference.model.rotary_emb.full_attention_inv_freq
        divisors = torch.where(frequencies > 0, 1.0, 1e30)
    elif config["rope_parameters"].get("rope_type") == "llama3":
        frequencies = model.reference.model.rotary_emb.inv_freq
        unscaled = config["rope_parameters"]["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        divisors = unscaled / frequencies
    else:
        return {}
    return {"rope_freqs.weight": (divisors.numpy(), "F32")}


def _conversions(architecture, config, name):
    """The file's tensors for one of transformers' in memory: the name of each, and the function that makes it."""
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if (scale := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)) and scale[2] in _SCALES:
        yield f"blk.{scale[1]}.{_SCALES[scale[2]]}", torch.clone
        return
    number = next(number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == architecture)
    table = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    for renamed, convert in _rearranged(architecture, config, name):
        yield table.get_name(renamed, (".weight", ".bias")), convert


def _rearranged(architecture, config, name):
    if architecture == "gpt-oss" and ".experts." in name:  # [expert, input, output], with gate and up alternating
        upright = torch.clone if name.endswith("bias") else lambda t: t.mT
        if "gate_up" not in name:
            return [(name, upright)]
        halves = enumerate(name.replace("gate_up", half) for half in ("gate", "up"))
        return [(half, lambda t, first=first: upright(t[..., first::2])) for first, half in halves]
    if "experts.gate_up" in name and architecture != "gemma4":
        halves = enumerate(name.replace("gate_up", half) for half in ("gate", "up"))
        return [(half, lambda t, index=index: t.chunk(2, 1)[index]) for index, half in halves]
    if architecture in ("llama", "smollm3", "mistral3") and re.search(r"\.[qk]_proj\.", name):
        heads = config["num_attention_heads" if ".q_proj" in name else "num_key_value_heads"]
        return [(name, lambda t: t.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2))]
    if ".linear_attn." in name:
        return _in_delta_net(architecture, config, name)
    if name.endswith("norm.weight") and architecture.startswith(("gemma2", "gemma3", "qwen3next", "qwen35")):
        return [(name, lambda t: t + 1)]
    return [(name, torch.clone)]


def _in_delta_net(architecture, config, name):
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    group = config["linear_num_value_heads"] // key_heads
    if "in_proj_qkvz" in name:
        widths = [key_dim, key_dim, *[group * config["linear_value_head_dim"]] * 2]

        def sections(t, wanted):
            return torch.cat([s.flatten(0, 1) for s in t.unflatten(0, (key_heads, -1)).split(widths, 1)[wanted]])

        named = {"qkv": slice(3), "z": slice(3, 4)}
        return [(name.replace("qkvz", own), partial(sections, wanted=wanted)) for own, wanted in named.items()]

    def convert(t):
        t = -t.exp() if "A_log" in name else t.squeeze()
        if architecture == "qwen3next" or ".norm." in name:
            return t
        axis, keys = int("out_proj" in name), 2 * key_heads * key_dim if re.search("qkv|conv1d", name) else 0
        t = t.transpose(0, axis)
        values = t[keys:].unflatten(0, (key_heads, group, -1)).transpose(0, 1).flatten(0, 2)
        return torch.cat([t[:keys], values]).transpose(0, axis)

    return [(name, convert)]
