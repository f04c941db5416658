"""A tiny checkpoint of each family, with random weights, and the transformers model that it must match.

Checkpoints that transformers cannot write are made by renaming an equivalent model. See model_runs.py for the match.
"""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from tests.support.tiny_tokenizer import save_tokenizer

torch.set_num_threads(1)  # at these sizes, more threads only wait for each other

VOCABULARY, CONTEXT, SHORT_TOKENS = 384, 1024, 64

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 0.01,  # large enough to matter
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 32, "sliding_window": 40, "query_pre_attn_scalar": 20, "final_logit_softcapping": 4.0}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 40, "final_logit_softcapping": 4.0}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 12,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
}
_GLM_EXPERTS = {key: _DEEPSEEK[key] for key in ("n_routed_experts", "n_group", "topk_group", "routed_scaling_factor")}
_GLM_EXPERTS |= {"num_experts_per_tok": 3, "moe_intermediate_size": 64}
_MINIMAX_FACTORS = {
    "full_attn_alpha_factor": 1.3,
    "full_attn_beta_factor": 0.9,
    "linear_attn_alpha_factor": 1.1,
    "linear_attn_beta_factor": 0.7,
    "mlp_alpha_factor": 1.6,
    "mlp_beta_factor": 1.2,
}
_DELTA_NET = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET |= {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 24, "linear_value_head_dim": 32}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2}
_SHARED_EXPERT |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 28, "patch_size": 7}
_MISTRAL_NAMES = {
    r"^(language_model\.)?(model\.)?": "",
    "^embed_tokens": "tok_embeddings",
    "^lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"(self_attn|attention)\.(.)_proj": r"attention.w\2",
    r"\.(mlp|block_sparse_moe)\.": ".feed_forward.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "^vision_tower": "vision_encoder",
    r"^multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^multi_modal_projector\.patch_merger": "patch_merger",
    r"^multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"^multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
}


def _longrope(pairs):
    short, long = [1 + i / 10 for i in range(pairs)], [1.5 + i for i in range(pairs)]
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long}


# name: (model_type, how its config differs from _SIZES)
_NATIVE = {
    "llama": ("llama", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 40}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 300}),
    "ministral": (
        "ministral",
        {"head_dim": 32, "sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "mistral3": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, "tie_word_embeddings": True}
        | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True}
        | {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    ),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [1]}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3_5_moe_vision": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERT),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3_vision": ("gemma3_text", _GEMMA | {"final_logit_softcapping": None, "sliding_window_pattern": 2}),
    "gemma4": (  # as E2B is
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_FULL, _SLIDING, _FULL, _SLIDING, _FULL], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (  # as 26B-A4B is
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 40, "swiglu_limit": 1.0, "swiglu_alpha": 1.4, **_EXPERTS}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "phi3": (
        "phi3",
        {"original_max_position_embeddings": SHORT_TOKENS, "sliding_window": 300}
        | {"rope_parameters": _longrope(9) | {"partial_rotary_factor": 0.75}},
    ),
    "glm": ("glm", {"head_dim": 32, "rope_theta": 50000.0}),
    "glm4": ("glm4", {"head_dim": 32}),
    "glm4_moe": ("glm4_moe", _GLM_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        {key: value for key, value in _DEEPSEEK.items() if key not in ("first_k_dense_replace", "rope_parameters")}
        | {"num_hidden_layers": 2, "mlp_layer_types": ["sparse", "dense"], "moe_intermediate_size": 64},
    ),
    "kimi_k25": ("deepseek_v3", _DEEPSEEK | {"num_hidden_layers": 2, "moe_intermediate_size": 64}),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"head_dim": 32, "sliding_window": 40, "final_logit_softcapping": 4.0, "post_norm_eps": 0.1}
        | {"qk_scale_factor": 1.7, "output_multiplier": 0.8},
    ),
    "minimax_m2": ("minimax_m2", {"head_dim": 32, "rotary_dim": 16, **_EXPERTS}),
    "deepseek_v2_lite": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy"}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"attention_bias": True}),
    "minimax": (
        "minimax",
        {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
        | {"head_dim": 32, **_EXPERTS, **_MINIMAX_FACTORS},
    ),
    "nemotron_h": (
        "nemotron_h",
        {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*-M", "head_dim": 32, "layer_norm_epsilon": 0.01}
        | {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 24}
        | {"time_step_limit": [0.3, 1.2], "use_bias": True, "mlp_bias": True}
        | {"n_routed_experts": 6, "n_group": 2, "routed_scaling_factor": 2.5, "moe_latent_size": 64}
        | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {"num_hidden_layers": 3, "layer_types": ["conv", _FULL, "conv"], "conv_bias": True, "norm_eps": 0.01}
        | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"routed_scaling_factor": 1.5},
    ),
}
# name: (wrapper's model_type, its tower's settings)
_WRAPPERS = {
    "mistral3": ("mistral3", {"model_type": "pixtral"}),
    "qwen3_5_moe_vision": ("qwen3_5_moe", {"out_hidden_size": 96, "num_position_embeddings": 16}),
    "gemma3_vision": ("gemma3", {"vision_use_head": False}),
    "kimi_k25": ("kimi_k25", {"pos_emb_height": 4, "pos_emb_width": 5}),
    "muse_glimmer": ("muse_glimmer", {"pos_emb_height": 4, "pos_emb_width": 4}),
}
_WRAPPER_SIZES = {
    "gemma3": {"mm_tokens_per_image": 4},
    "kimi_k25": {"projection_hidden_size": 32},
    "muse_glimmer": {"out_hidden_size": 128, "projector_hidden_size": 48},
}


@dataclass
class TinyModel:
    folder: Path
    reference: torch.nn.Module  # in fp32, with the values that the checkpoint holds

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())

    @property
    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    def rewrite(self, config=None, tensors=None):
        if config is not None:
            (self.folder / "config.json").write_text(json.dumps(config))
        if tensors is not None:
            _save(tensors, self.folder / "model.safetensors")

    @torch.no_grad()
    def logprobs(self, tokens, prompt_length):
        """Row i is the distribution of the token after `tokens[i]`, as it is while generating from that prompt."""
        rows = self.reference(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        if prompt_length <= SHORT_TOKENS < len(tokens):  # LongRoPE used its short factors until then
            rows[:SHORT_TOKENS] = self.logprobs(tokens[:SHORT_TOKENS], prompt_length)
        return rows


def build(name, folder, dtype=torch.float32, max_shard_size="1GB", **settings):
    """One of NAMES. `settings` change the config of the transformers model."""
    base, convert = _CONVERTED.get(name, (name, None))
    model_type, own = _NATIVE[base]
    model_type = settings.pop("model_type", model_type)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | own | settings))
    auto = transformers.AutoModelForCausalLM
    if base in _WRAPPERS:
        wrapper, tower = _WRAPPERS[base]
        shared = {"text_config": config, "vision_config": _TOWER | tower, "image_token_index": VOCABULARY}
        shared |= _WRAPPER_SIZES.get(wrapper, {})
        config = transformers.AutoConfig.for_model(wrapper, tie_word_embeddings=config.tie_word_embeddings, **shared)
        auto = transformers.AutoModelForImageTextToText
    reference = auto.from_config(config, attn_implementation="eager").eval()
    randomize(reference, dtype)
    copy.deepcopy(reference).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    save_tokenizer(folder)
    model = TinyModel(folder, reference)
    if convert:
        convert(model)
    return model


@torch.no_grad()
def randomize(model, dtype=torch.float32):
    """Attention is sharp, and no norm or bias is neutral, so a mistake anywhere shows in the logprobs."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("_decay", "slope_rate")):
            continue
        if name.endswith("A_log"):  # some heads forget within a few tokens, and others after hundreds
            tensor.copy_(torch.linspace(-5, 0, len(tensor)).to(dtype))
        elif tensor.ndim > 1:
            gain = 2 if re.search(r"(q|qkv|q_b)_proj|gate\.weight|lm_head", name) else 1
            tensor.copy_((gain * noise / tensor.shape[-1] ** 0.5).to(dtype))
        else:
            has_offset = re.match("gemma[23]|qwen3_(5|next)", model.config.model_type) and "linear_attn" not in name
            tensor.copy_((0.2 * noise + ("bias" not in name and not has_offset)).to(dtype))


def _save(tensors, path):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def renamed(tensors, replacements):
    """Each pattern is replaced in every name, in order."""

    def rename(name):
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def _reorder_heads(tensors, order, start=""):
    """Permutes each head's rows of q and k alike, which changes only where RoPE finds its pairs.

    `start` is a pattern for the start of their names.
    """
    return {
        name: tensor.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
        if re.match(rf"{start}.*\.[qk]_proj", name)
        else tensor
        for name, tensor in tensors.items()
    }


def add_mistral_format(model):
    """Beside the files that are there."""
    config = model.config
    text = config.get("text_config", config)
    head_dim = text["head_dim"] or text["hidden_size"] // text["num_attention_heads"]
    params = {
        "dim": text["hidden_size"],
        "n_layers": text["num_hidden_layers"],
        "head_dim": head_dim,
        "hidden_dim": text["intermediate_size"],
        "n_heads": text["num_attention_heads"],
        "n_kv_heads": text["num_key_value_heads"],
        "norm_eps": text["rms_norm_eps"],
        "vocab_size": text["vocab_size"],
        "rope_theta": text["rope_parameters"]["rope_theta"],
        "sliding_window": text["sliding_window"],
        "max_seq_len": text["max_position_embeddings"],
    }
    if "layer_types" in text:
        params["sliding_window"] = [
            text["sliding_window"] if "sliding" in kind else None for kind in text["layer_types"]
        ]
    if beta := (rope := text["rope_parameters"]).get("llama_4_scaling_beta"):
        trained = {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
        params["yarn"] = {"factor": rope["factor"], "beta": 32, "alpha": 1, "apply_scale": False, **trained}
        params |= {"llama_4_scaling": {"beta": beta, **trained}, "tied_embeddings": text["tie_word_embeddings"]}
    if "num_local_experts" in text:
        params["moe"] = {"num_experts": text["num_local_experts"], "num_experts_per_tok": text["num_experts_per_tok"]}
    tensors = _reorder_heads(model.tensors, _neighbours(head_dim), "(?!vision_tower)")
    if vision := config.get("vision_config"):
        params["vision_encoder"] = {key: vision[key] for key in _TOWER} | {
            "image_token_id": config["image_token_index"],
            "mm_projector_id": "patch_merge",
            "spatial_merge_size": 2,
            "add_pre_mm_projector_layer_norm": True,
            "adapter_bias": False,
        }
        tensors = _reorder_heads(tensors, _neighbours(vision["head_dim"]), "vision_tower")
    (model.folder / "params.json").write_text(json.dumps(params))
    _save(renamed(tensors, _MISTRAL_NAMES), model.folder / "consolidated.safetensors")


def _neighbours(head_dim):
    """The order that puts each of RoPE's pairs side by side."""
    return [index for pair in range(head_dim // 2) for index in (pair, pair + head_dim // 2)]


def to_mistral_format(model):
    add_mistral_format(model)
    for filename in ("config.json", "model.safetensors"):
        (model.folder / filename).unlink()


def _to_phi3_vision(model):
    config = model.config
    rope = config.pop("rope_parameters")
    scaling = {"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    config |= {"architectures": ["Phi3VForCausalLM"], "model_type": "phi3_v", "rope_scaling": scaling}
    config |= {"partial_rotary_factor": rope["partial_rotary_factor"]}
    model.rewrite(config, model.tensors | {"model.vision_embed_tokens.glb_GN": torch.ones(1, 1, 64)})


def _to_chatglm(model):
    config, tensors = model.config, model.tensors
    for name in [name for name in tensors if ".q_proj." in name]:
        pieces = [tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(pieces)
    names = {
        r"^model\.embed_tokens": "transformer.embedding.word_embeddings",
        r"^model\.layers": "transformer.encoder.layers",
        r"^model\.norm": "transformer.encoder.final_layernorm",
        "^lm_head": "transformer.output_layer",
        "self_attn": "self_attention",
        "o_proj": "dense",
        "gate_up_proj": "dense_h_to_4h",
        "down_proj": "dense_4h_to_h",
    }
    own = {
        "architectures": ["ChatGLMModel"],
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "padded_vocab_size": config["vocab_size"],
        "num_attention_heads": config["num_attention_heads"],
        "multi_query_attention": True,
        "multi_query_group_num": config["num_key_value_heads"],
        "kv_channels": config["head_dim"],
        "add_qkv_bias": True,
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_ratio": config["rope_parameters"]["rope_theta"] / 10000,
        "seq_length": config["max_position_embeddings"],
        "torch_dtype": config["dtype"],
    }
    model.rewrite(own, renamed(tensors, names) | {"transformer.rotary_pos_emb.inv_freq": torch.ones(8)})


class _Remnant(torch.nn.Module):
    """What the search leaves of a mixer or an MLP: one product under this name, or nothing."""

    def __init__(self, name, hidden):
        super().__init__()
        self.name = name
        if name:
            self.add_module(name, torch.nn.Linear(hidden, hidden, bias=False))

    def forward(self, hidden_states):
        return getattr(self, self.name)(hidden_states) if self.name else torch.zeros_like(hidden_states)


class _MixerRemnant(_Remnant):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states), None


def _to_nemotron_nas(model):
    """Cuts down the reference too."""
    gone, flat = {"no_op": True}, {"replace_with_linear": True}
    blocks = [
        ({"n_heads_in_group": 2}, {"ffn_mult": 1.5}),
        (gone, {"ffn_mult": 5.25}),
        ({"n_heads_in_group": 4}, flat),
        (flat, gone),
        (gone, gone),
        ({"n_heads_in_group": 2}, {"ffn_mult": 0.5}),
    ]
    config, decoder = model.reference.config, model.reference.model
    hidden = config.hidden_size
    decoder.layers = torch.nn.ModuleList(copy.deepcopy(decoder.layers[0]) for _ in blocks)
    config.num_hidden_layers = len(blocks)
    for index, (layer, (attention, ffn)) in enumerate(zip(decoder.layers, blocks, strict=True)):
        sized = copy.deepcopy(config)
        sized.num_key_value_heads = config.num_attention_heads // attention.get("n_heads_in_group", 1)
        sized.intermediate_size = -(-int(2 * ffn.get("ffn_mult", 1) * hidden / 3) // 256) * 256
        layer.self_attn, layer.mlp = LlamaAttention(sized, index), LlamaMLP(sized)
        if attention in (gone, flat):
            layer.self_attn = _MixerRemnant(attention == flat and "linear_attn", hidden)
        if ffn in (gone, flat):
            layer.mlp = _Remnant(ffn == flat and "linear_mlp", hidden)
        for half, norm in ((attention, "input_layernorm"), (ffn, "post_attention_layernorm")):
            if half == gone:
                setattr(layer, norm, torch.nn.Identity())
    randomize(model.reference.eval(), getattr(torch, model.config["dtype"]))
    own = {
        "architectures": ["DeciLMForCausalLM"],
        "model_type": "nemotron-nas",
        "num_hidden_layers": len(blocks),
        "intermediate_size": None,
        "num_key_value_heads": None,
        "block_configs": [{"attention": attention, "ffn": ffn} for attention, ffn in blocks],
    }
    model.rewrite(model.config | own, model.reference.state_dict())


def _to_minimax_m1(model):
    """The original turns half of each head. The reference does the same once half its frequencies are zero."""
    config = model.config
    half, theta = config["head_dim"] // 2, config.pop("rope_parameters")["rope_theta"]
    frequencies = model.reference.model.rotary_emb.inv_freq
    frequencies[: half // 2], frequencies[half // 2 :] = theta ** (-torch.arange(0, half, 2) / half), 0
    order = torch.arange(2 * half).view(4, -1)[[0, 2, 1, 3]].flatten().tolist()
    tensors = {name: tensor for name, tensor in model.tensors.items() if name.endswith(".weight")}
    for key in _MINIMAX_FACTORS:
        config[f"layernorm_{key.removesuffix('_factor').replace('attn', 'attention')}"] = config.pop(key)
    config |= {
        "architectures": ["MiniMaxM1ForCausalLM"],
        "model_type": "minimax_m1",
        "attn_type_list": [int(kind == "full_attention") for kind in config.pop("layer_types")],
        "rotary_dim": half,
        "rope_theta": theta,
        "postnorm": True,
        "shared_intermediate_size": 0,
    }
    del config["dtype"]
    model.rewrite(config, _reorder_heads(tensors, order))


# name: (the model that it is made from, how)
_CONVERTED = {
    "ministral_consolidated": ("ministral", to_mistral_format),
    "mistral3_consolidated": ("mistral3", to_mistral_format),
    "ministral3_consolidated": ("ministral3", to_mistral_format),
    "mixtral_consolidated": ("mixtral", to_mistral_format),
    "phi3_vision": ("phi3", _to_phi3_vision),
    "chatglm": ("glm", _to_chatglm),
    "nemotron_nas": ("llama", _to_nemotron_nas),
    "minimax_m1": ("minimax", _to_minimax_m1),
}
NATIVE_NAMES = tuple(_NATIVE)
NAMES = (*_NATIVE, *_CONVERTED)
