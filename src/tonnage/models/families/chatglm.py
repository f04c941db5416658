"""GLM-4 and ChatGLM3 as first published (`ChatGLMModel`), with their own config keys and tensor names."""

from dataclasses import replace

from tonnage.models.common.builder import CheckpointLayout, SpecBuilder
from tonnage.spec.model import ModelSpec

_LAYOUT = CheckpointLayout(
    prefix="transformer.",
    embedding="embedding.word_embeddings",
    layers="encoder.layers",
    final_norm="encoder.final_layernorm",
    head="output_layer",
    mixer="self_attention",
    qkv=("query_key_value",),
    out="dense",
    gate_up=("dense_h_to_4h",),
    down="dense_4h_to_h",
    interleaved_rope=True,
)


def describe(b: SpecBuilder) -> ModelSpec:
    config = b.config.with_defaults(multi_query_attention=False)
    config.require_unset("position_encoding_2d", "apply_residual_connection_post_layernorm")
    config.require_unset("pre_seq_len", "quantization_bit", "vision_config")
    config.require_on("multi_query_attention", "rmsnorm", "post_layer_norm", "original_rope")
    all_biases = config.get_bool("add_bias_linear", False)
    b = replace(b, layout=_LAYOUT).overriding(
        num_hidden_layers=config.get_int("num_layers", maximum=4096),
        vocab_size=config.get_int("padded_vocab_size"),
        intermediate_size=config.get_int("ffn_hidden_size"),
        head_dim=config.get_int("kv_channels", 128, maximum=4096),
        num_key_value_heads=config.get_int("multi_query_group_num", 1),
        rms_norm_eps=config.get_float("layernorm_epsilon", 1e-5),
        attention_bias=all_biases or config.get_bool("add_qkv_bias", False),
        mlp_bias=all_biases,
    )
    b = b.with_defaults(max_position_embeddings=config.get_int("seq_length", 2048))
    b = b.with_rope_defaults(rope_theta=10000 * config.get_float("rope_ratio", 1), partial_rotary_factor=0.5)
    layers = (b.layer(i, b.attention(i, out_bias=all_biases), b.mlp(i)) for i in b.indices)
    return b.model(layers, unused=["transformer.rotary_pos_emb."])
