"""Mistral's own format: params.json and consolidated*.safetensors. The models in it are those of the other format."""

from typing import Any

from tonnage.models.common.builder import CheckpointLayout
from tonnage.models.common.config import Config

LAYOUT = CheckpointLayout(
    stem="consolidated",
    embedding="tok_embeddings",
    layers="layers",
    final_norm="norm",
    head="output",
    mixer_norm="attention_norm",
    mixer="attention",
    qkv=("wq", "wk", "wv"),
    out="wo",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    down="w2",
    interleaved_rope=True,
)

_SIZES = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
}
_UNIMPLEMENTED = (
    "use_scaled_rope",
    "lora",
    "multimodal",
    "use_biases",
    "kv_lora_rank",
    "ragged_attention",
    "nope",
    "softmax_tanh_gating",
    "ssmax_scaling",
    "lerope",
)
_USUAL_CONTEXT = 128_000  # as in vLLM


def translate_params(params: Config, beside: Config) -> Config:
    """Into the keys of config.json. `beside` is that file, which is empty if the model has none."""
    params.require_unset(*_UNIMPLEMENTED)
    params.require_on("causal")
    params.get_choice("model_type", {"transformer": None}, "transformer")
    if params.has("quantization"):
        params = params.overriding(quantization_config=_quantization(params.get_section("quantization")))
    beside = beside.get_section("text_config") if beside.has("text_config") else beside
    text = params.with_defaults(
        **{theirs: params.get_int(ours) for theirs, ours in _SIZES.items()},
        rms_norm_eps=params.get_float("norm_eps"),
        hidden_act=params.values.get("activation"),
        tie_word_embeddings=params.get_bool("tied_embeddings", False),
        rope_parameters={"rope_theta": 1e4 if params.has("sliding_window") else 1e6},  # only the first model slid
    ).overriding(model_type=None, **_windows(params))
    if not text.has("max_position_embeddings"):
        context = params.get_int("max_seq_len", beside.get_int("max_position_embeddings", _USUAL_CONTEXT))
        text = text.overriding(max_position_embeddings=context)
    if params.has("yarn"):
        text = text.overriding(rope_scaling=_yarn(params.get_section("yarn")))
    if params.has("moe"):
        moe = params.get_section("moe")
        moe.require_unset("num_shared_experts", "expert_hidden_dim", "first_k_dense_replace")
        counts = {
            "num_local_experts": moe.get_int("num_experts"),
            "num_experts_per_tok": moe.get_int("num_experts_per_tok"),
        }
        return text.overriding(architectures=["MixtralForCausalLM"], **counts)
    architecture = "MistralForCausalLM"
    if params.has("llama_4_scaling"):
        architecture = "Ministral3ForCausalLM"
        text = text.with_defaults(head_dim=None).overriding(model_type="ministral3")
    if not params.has("vision_encoder"):
        return text.overriding(architectures=[architecture])
    vision = params.get_section("vision_encoder")
    merges = vision.values.get("mm_projector_id") == "patch_merge"
    return params.overriding(
        architectures=["Mistral3ForConditionalGeneration"],
        text_config=text.values,
        vision_config=vision.with_defaults(hidden_act="silu", add_pre_mm_projector_layer_norm=False).values,
        image_token_index=vision.get_int("image_token_id", 10, minimum=0),
        spatial_merge_size=vision.get_int("spatial_merge_size", 1) if merges else 0,
        multimodal_projector_bias=vision.get_bool("adapter_bias", True),
    )


def _yarn(yarn: Config) -> dict[str, Any]:
    yarn.require_only(("factor", "original_max_position_embeddings", "beta", "alpha", "apply_scale"))
    return {
        "rope_type": "yarn",
        "factor": yarn.get_float("factor"),
        "original_max_position_embeddings": yarn.get_int("original_max_position_embeddings"),
        "beta_fast": yarn.get_float("beta", 32),
        "beta_slow": yarn.get_float("alpha", 1),
        "attention_factor": None if yarn.get_bool("apply_scale", True) else 1.0,
    }


def _quantization(settings: Config) -> dict[str, Any]:
    """Mistral's own settings are for FP8. Other tools write theirs under the same key."""
    if settings.has("quant_method"):
        return dict(settings.values)
    settings.get_choice("qformat_weight", {"fp8_e4m3": None})
    schemes = {"TENSOR": "static", "NO_SCALES": "dynamic", "BLOCK": "dynamic"}
    activations = settings.get_choice("qscheme_act", schemes, "TENSOR")
    fp8: dict[str, Any] = {"quant_method": "fp8", "activation_scheme": activations}
    if settings.get_choice("qscheme_weight", {"TENSOR": False, "BLOCK": True}, "TENSOR"):
        fp8["weight_block_size"] = [settings.get_int("block_size_out"), settings.get_int("block_size_in")]
    return fp8


def _windows(params: Config) -> dict[str, Any]:
    """A list is a pattern that repeats down the layers, with null for full attention."""
    if not isinstance(params.values.get("sliding_window"), list):
        return {"sliding_window": params.values.get("sliding_window")}
    entries = params.get_list("sliding_window")
    pattern = [entries.get_int(key) if entries.has(key) else None for key in entries.values]
    sizes = set(pattern) - {None}
    if len(sizes) != 1:
        params.refuse("sliding_window", "should hold windows of one size, and nulls")
    layers = range(params.get_int("n_layers", maximum=4096))
    kinds = ["sliding_attention" if pattern[i % len(pattern)] else "full_attention" for i in layers]
    return {"sliding_window": sizes.pop(), "layer_types": kinds}
