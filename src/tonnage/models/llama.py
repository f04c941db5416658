"""Llama 1 to 3, and the many models that share its layout (SmolLM2, Yi, TinyLlama)."""

from tonnage.core.options import FloatType
from tonnage.models.config import Config
from tonnage.models.rope import read_context, read_rope
from tonnage.models.spec import Attention, Branch, DenseMlp, Layer, ModelSpec
from tonnage.models.weights import Matrix, Norm, Part

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def describe(config: Config, architecture: str, dtype: FloatType, window: int | None = None) -> ModelSpec:
    hidden, inner, vocab = (config.count(key) for key in ("hidden_size", "intermediate_size", "vocab_size"))
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"should divide the {heads} attention heads")
    head_dim = config.count("head_dim", hidden // heads, most=4096)
    rope = read_rope(config, head_dim)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)

    def norm(module: str) -> Norm:
        return Norm(module, hidden, config.number("rms_norm_eps", 1e-6))

    def attention(at: str) -> Attention:
        sizes = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        qkv = Matrix(tuple(Part(f"{at}.{name}", n * head_dim) for name, n in sizes.items()), hidden, attention_bias)
        out = Matrix((Part(f"{at}.o_proj", hidden),), heads * head_dim, attention_bias)
        return Attention(qkv, out, heads, kv_heads, head_dim, head_dim**-0.5, rope, window)

    def mlp(at: str) -> DenseMlp:
        gate_up = Matrix((Part(f"{at}.gate_proj", inner), Part(f"{at}.up_proj", inner)), hidden, mlp_bias, gated=True)
        down = Matrix((Part(f"{at}.down_proj", hidden),), inner, mlp_bias)
        return DenseMlp(gate_up, down, config.choice("hidden_act", _ACTIVATIONS, "silu"))

    def layer(at: str) -> Layer:
        return Layer(
            (
                Branch(norm(f"{at}.input_layernorm"), attention(f"{at}.self_attn")),
                Branch(norm(f"{at}.post_attention_layernorm"), mlp(f"{at}.mlp")),
            )
        )

    embedding = Matrix((Part("model.embed_tokens", vocab),), hidden)
    return ModelSpec(
        architecture,
        dtype,
        max_context=read_context(config),
        embedding=embedding,
        layers=tuple(layer(f"model.layers.{i}") for i in range(config.count("num_hidden_layers", most=4096))),
        final_norm=norm("model.norm"),
        head=embedding if config.flag("tie_word_embeddings", False) else Matrix((Part("lm_head", vocab),), hidden),
    )
