"""Translates a GGUF file's metadata into the keys of config.json, so that the usual families describe the model.

What the converter does not record has the value that all the published models of that architecture share.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_model import GgufModel
from tonnage.models.common.config import Config

Values = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
_UNREAD = "Tonnage does not read it, and results might be wrong without it: give the original with --hf-config-path"
# Keys that change nothing for text, or that restate a tensor's shape.
_HARMLESS = ["vocab_size", "rope.scaling.finetuned", "rope.dimension_sections", "n_deepstack_layers"]
# Keys that some converters wrote for every model, and that llama.cpp reads for none of these architectures.
_HARMLESS += ["tensor_data_layout", "use_parallel_residual", "attention.layer_norm_epsilon"]
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {key: key for key in ("top_k", "top_p", "min_p")}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_ext_factor": "extrapolation_factor"}
_YARN |= {"attn_factor": "attn_factor"}
# The converter's tensors are those of the second type of model.
_STORED_AS = {"qwen3_next": "qwen3_5_moe_text", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}


class _Metadata:
    """The keys under an architecture's name. It records those that are read, so that the others can be refused."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self.model, self._prefix = model, f"{architecture}."
        own = {key: value for key, value in model.metadata.items() if key.startswith(self._prefix)}
        self._config = Config(own, model.name, error_type=InputError)
        self._read = {self._prefix + key for key in _HARMLESS}

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(self._prefix + key)
        return self._config.values.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        """A whole number. A list that gives each layer the same one stands for it."""
        value, config = self.get(key, default), self._config
        if value is None:
            raise InputError(f"{self.model.name} lacks {self._prefix}{key}: give its config with --hf-config-path")
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        return config.overriding(**{self._prefix + key: value}).get_int(self._prefix + key, minimum=minimum)

    def by_layer(self, key: str) -> list[Any]:
        """One value for each layer, whether the file lists them or states one for all."""
        value, blocks = self.get(key), self.count("block_count")
        if value is None or (isinstance(value, list) and len(value) != blocks):
            self.refuse(key, f"should be one value, or one for each of the {blocks} layers")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    @property
    def layers(self) -> int:
        """Without those of multi-token prediction, which come last."""
        layers = self.count("block_count") - self.count("nextn_predict_layers", 0, minimum=0)
        if not 0 < layers <= 4096:
            self.refuse("block_count", "should leave from 1 to 4,096 layers")
        return layers

    def has_tensor(self, *names: str) -> bool:
        return any(name in self.model.tensors for name in names)

    def require(self, key: str, value: object) -> None:
        if self.get(key, value) != value:
            self.refuse(key, f"Tonnage supports only {value} in this model")

    def refuse(self, key: str, reason: str) -> None:
        self._config.refuse(self._prefix + key, reason)

    def require_all_read(self) -> None:
        self._config.require_only(self._read, _UNREAD)


def translate_metadata(model: GgufModel) -> Values:
    """The model's config, from its file alone."""
    name = architecture_of(model)
    metadata = _Metadata(model, name)
    if metadata.get("pooling_type"):
        metadata.refuse("pooling_type", "Tonnage reads embedding and reranking models only from safetensors")
    metadata.require("attention.causal", True)
    values = _ARCHITECTURES[name](metadata)
    metadata.require_all_read()
    return {key: value for key, value in values.items() if value is not None} | _settled_by_file(model)


def adapt_config(model: GgufModel, original: Mapping[str, Any]) -> Values:
    """The config of --hf-config-path, cut down to its text model, and to what the converter kept of that."""
    architecture_of(model)
    text = original.get("text_config")
    values = dict(text if isinstance(text, Mapping) else original)
    for key in ("architectures", "quantization_config", "dtype", "torch_dtype"):
        values.pop(key, None)
    kind = str(values.get("model_type"))
    settled = _settled_by_file(model)
    return values | {"model_type": _STORED_AS.get(kind, kind)} | settled


def architecture_of(model: GgufModel) -> str:
    """llama.cpp's name for it."""
    name, kind = model.metadata.get("general.architecture"), model.metadata.get("general.type", "model")
    if kind != "model" or name == "clip":
        what = "an image projector (mmproj)" if name == "clip" else f"of the type {kind!r:.40}"
        raise InputError(f"{model.name} is {what}, not a model: give the model's own GGUF file", "model")
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise InputError(
            f"{model.name}: general.architecture is {name!r:.80}; from GGUF, Tonnage reads "
            f"{', '.join(_ARCHITECTURES)}. Try a safetensors copy of the model",
            "model",
        )
    return name


def generation_settings(model: GgufModel) -> Values:
    """What the converter kept of generation_config.json, in that file's keys."""
    metadata = model.metadata
    settings = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    settings["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    settings |= {key: metadata.get(f"general.sampling.{key}") for key in ("mirostat", "xtc_probability")}
    ends = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):  # Ollama's converter writes it
        ends += listed
    settings["eos_token_id"] = [token for token in ends if token is not None]
    return {key: value for key, value in settings.items() if value is not None}


def _settled_by_file(model: GgufModel) -> Values:
    embedding = model.tensors.get("token_embd.weight")
    if embedding is None:
        raise InputError(f"{model.name} has no token_embd.weight, so it holds no model to run")
    return {"vocab_size": embedding.shape[0], "tie_word_embeddings": "output.weight" not in model.tensors}


def _sizes(m: _Metadata, architecture: str) -> Values:
    """What every architecture states in the same way."""
    hidden, heads = m.count("embedding_length"), m.count("attention.head_count")
    head_dim = m.count("attention.key_length", hidden // heads)
    m.require("attention.value_length", head_dim)
    return {
        "architectures": [architecture],
        "hidden_size": hidden,
        "num_hidden_layers": m.layers,
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": m.count("context_length"),
        "rms_norm_eps": m.get("attention.layer_norm_rms_epsilon"),
        "rope_theta": m.get("rope.freq_base", 10000.0),
    }


def _decoder(m: _Metadata, architecture: str, *, partial_rope: bool = False) -> Values:
    """One whose layers all have the same sizes."""
    values = _sizes(m, architecture)
    if partial_rope:
        values["partial_rotary_factor"] = m.count("rope.dimension_count") / values["head_dim"]
    else:
        m.require("rope.dimension_count", values["head_dim"])
    return values | {
        "num_key_value_heads": m.count("attention.head_count_kv", values["num_attention_heads"]),
        "intermediate_size": m.count("feed_forward_length", 0, minimum=0) or None,
        "rope_scaling": _rope_scaling(m),
    }


def _rope_scaling(m: _Metadata) -> Values | None:
    kind, factor = m.get("rope.scaling.type", "linear"), m.get("rope.scaling.factor", m.get("rope.scale_linear"))
    trained = m.get("rope.scaling.original_context_length")
    is_scaled = kind != "none" and factor not in (None, 0, 1)
    if kind not in ("none", "linear", "yarn"):
        m.refuse("rope.scaling.type", "from GGUF, Tonnage supports none, linear and yarn")
    if divisors := _rope_divisors(m):  # Llama 3's scaling, which the converter has worked out for each pair
        if is_scaled:
            m.refuse("rope.scaling.factor", f"Tonnage does not apply it together with {ROPE_DIVISORS}")
        return {"rope_type": "divided", "divisors": divisors}
    if not is_scaled:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = trained
        scaling |= {ours: m.get(f"rope.scaling.{theirs}") for theirs, ours in _YARN.items()}
        # This key holds either of two settings. Only `attn_factor`, which multiplies the usual gain, is ever below 1.
        if (gain := m.get("rope.scaling.yarn_attn_factor")) is not None:
            if not (isinstance(gain, float) and gain < 1) or scaling["attn_factor"]:
                m.refuse("rope.scaling.yarn_attn_factor", _UNREAD)
            scaling["attn_factor"] = gain
    return {key: value for key, value in scaling.items() if value is not None}


def _rope_divisors(m: _Metadata) -> list[float]:
    tensor = m.model.tensors.get(ROPE_DIVISORS)
    if tensor is None:
        return []
    if tensor.type.name != "F32" or tensor.size_bytes > 4 * 4096:
        raise InputError(f"{m.model.name}: {ROPE_DIVISORS} should hold an F32 for each pair of a head's values")
    return list(struct.unpack(f"<{tensor.size_bytes // 4}f", m.model.read_small(tensor)))


def _experts(m: _Metadata) -> Values:
    m.require("expert_gating_func", 1)  # softmax
    return {"num_experts": m.count("expert_count"), "num_experts_per_tok": m.count("expert_used_count")}


def _sliding_layers(m: _Metadata, period: int) -> list[str]:
    """The pattern says for each layer whether it slides, or is the period of the layers that do not."""
    key = "attention.sliding_window_pattern"
    if isinstance(m.get(key), list):
        sliding = m.by_layer(key)
    else:
        period = m.count(key, period)
        sliding = [(index + 1) % period > 0 for index in range(m.layers)]
    return ["sliding_attention" if each else "full_attention" for each in sliding]


def _llama(m: _Metadata, architecture: str = "LlamaForCausalLM") -> Values:
    """Mistral and Mixtral are stored as this architecture too, without a sliding window."""
    values = _decoder(m, architecture)
    values["attention_bias"] = m.has_tensor("blk.0.attn_q.bias", "blk.0.attn_qkv.bias")
    values["mlp_bias"] = m.has_tensor("blk.0.ffn_down.bias")
    if m.get("expert_count"):
        experts = _experts(m)
        values |= {"architectures": ["MixtralForCausalLM"], "num_local_experts": experts.pop("num_experts"), **experts}
    return values


def _mistral3(m: _Metadata) -> Values:
    """Mistral Small 3.1 and later, and Ministral 3, which scales its queries by their position."""
    values = _llama(m)
    if scaling := values["rope_scaling"]:
        if strength := m.get("rope.scaling.yarn_log_multiplier"):
            scaling |= {"mscale": 1.0, "mscale_all_dim": strength}
        if beta := m.get("attention.temperature_scale"):
            scaling["llama_4_scaling_beta"] = beta
            values["architectures"] = ["Ministral3ForCausalLM"]
    return values


def _qwen3(m: _Metadata, architecture: str = "Qwen3ForCausalLM") -> Values:
    return _decoder(m, architecture) | {"attention_bias": m.has_tensor("blk.0.attn_q.bias", "blk.0.attn_qkv.bias")}


def _qwen3_moe(m: _Metadata) -> Values:
    return _qwen3(m, "Qwen3MoeForCausalLM") | _qwen_experts(m)


def _qwen_experts(m: _Metadata) -> Values:
    return _experts(m) | {"moe_intermediate_size": m.count("expert_feed_forward_length"), "norm_topk_prob": True}


def _qwen3_5(m: _Metadata, architecture: str = "Qwen3_5ForCausalLM") -> Values:
    interval, heads = m.count("full_attention_interval", 4), m.count("ssm.time_step_rank")
    recurrent = [(index + 1) % interval > 0 for index in range(m.layers)]
    if m.get("attention.recurrent_layers") is not None:
        recurrent = m.by_layer("attention.recurrent_layers")
    return _decoder(m, architecture, partial_rope=True) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": m.count("ssm.conv_kernel"),
        "linear_num_key_heads": m.count("ssm.group_count"),
        "linear_key_head_dim": m.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": m.count("ssm.inner_size") // heads,
    }


def _qwen3_5_moe(m: _Metadata) -> Values:
    """Qwen3-Next too: the converter takes its interleaved projections apart."""
    shared = {"shared_expert_intermediate_size": m.count("expert_shared_feed_forward_length")}
    return _qwen3_5(m, "Qwen3_5MoeForCausalLM") | _qwen_experts(m) | shared


def _gemma(m: _Metadata, architecture: str, *, period: int, layers_of_27b: int, usual_window: int = 0) -> Values:
    """No key gives the scale of the queries. Only in the 27B models does it differ from the size of a head."""
    values = _decoder(m, architecture)
    is_27b, window = m.layers == layers_of_27b, m.get("attention.sliding_window", usual_window)
    scalar = values["hidden_size"] // values["num_attention_heads"] if is_27b else values["head_dim"]
    return values | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or None,
        "layer_types": _sliding_layers(m, period) if window else ["full_attention"] * m.layers,
        "final_logit_softcapping": m.get("final_logit_softcapping") or None,
    }


def _gemma2(m: _Metadata) -> Values:
    values = _gemma(m, "Gemma2ForCausalLM", period=2, layers_of_27b=46, usual_window=4096)  # its first files state none
    return values | {"attn_logit_softcapping": m.get("attn_logit_softcapping")}


def _gemma3(m: _Metadata) -> Values:
    values = _gemma(m, "Gemma3ForCausalLM", period=6, layers_of_27b=62)
    return values | {"rope_local_base_freq": m.get("rope.freq_base_swa")}


def _gemma4(m: _Metadata) -> Values:
    values, kinds = _sizes(m, "Gemma4ForCausalLM"), _sliding_layers(m, 6)
    head_dims = {"full_attention": values["head_dim"], "sliding_attention": m.count("attention.key_length_swa")}
    m.require("rope.dimension_count", head_dims["full_attention"])
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        m.require(key, head_dims["sliding_attention"])
    kv_heads, inner = m.by_layer("attention.head_count_kv"), m.by_layer("feed_forward_length")
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    ropes = {
        "full_attention": _proportional_rope(m) | {"rope_theta": values.pop("rope_theta")},
        "sliding_attention": {"rope_type": "default", "rope_theta": m.get("rope.freq_base_swa", 10000.0)},
    }
    values |= {
        "layer_types": kinds,
        "sliding_window": m.count("attention.sliding_window"),
        "rope_parameters": ropes,
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": not m.has_tensor(*(f"blk.{first_full}.attn_{name}.weight" for name in ("v", "qkv"))),
        "num_kv_shared_layers": m.count("attention.shared_kv_layers", 0, minimum=0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": m.count("embedding_length_per_layer_input", 0, minimum=0),
        "final_logit_softcapping": m.get("final_logit_softcapping") or None,
    }
    if table := m.model.tensors.get("per_layer_token_embd.weight"):
        values["vocab_size_per_layer_input"] = table.shape[0]
    inner_of_experts, top_k = m.get("expert_feed_forward_length"), m.get("expert_used_count")
    if m.get("expert_count") and m.has_tensor("blk.0.ffn_gate_inp.weight"):
        values |= {"enable_moe_block": True, "num_experts": m.count("expert_count"), "top_k_experts": top_k}
        values["moe_intermediate_size"] = inner_of_experts
    return values


def _proportional_rope(m: _Metadata) -> Values:
    """The converter stops the pairs that do not turn with a divisor of 1e30."""
    divisors = _rope_divisors(m) or [1.0]
    turning = divisors.count(1.0)
    if not all(divisor > 1e20 for divisor in divisors[turning:]):
        raise InputError(f"{m.model.name}: {ROPE_DIVISORS} should hold ones, and then 1e30 for the other pairs")
    return {"rope_type": "proportional", "partial_rotary_factor": turning / len(divisors)}


def _gpt_oss(m: _Metadata) -> Values:
    values = _decoder(m, "GptOssForCausalLM") | _experts(m)
    m.require("rope.freq_base_swa", values["rope_theta"])
    return values | {
        "rope_scaling": (values["rope_scaling"] or {"rope_type": "default"}) | {"truncate": False},
        "intermediate_size": m.count("expert_feed_forward_length"),
        "sliding_window": m.count("attention.sliding_window"),
        "layer_types": _sliding_layers(m, 2),
    }


_ARCHITECTURES: dict[str, Callable[[_Metadata], Values]] = {
    "llama": _llama,
    "smollm3": lambda m: _llama(m, "SmolLM3ForCausalLM"),
    "mistral3": _mistral3,
    "qwen2": lambda m: _decoder(m, "Qwen2ForCausalLM"),
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
    "qwen3next": _qwen3_5_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
