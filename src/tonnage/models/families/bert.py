"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT: encoders with learned positions, and a layer norm after each branch."""

from dataclasses import replace
from typing import NamedTuple

from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.spec.layer import Branch, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import DenseMlp
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Norm

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}
_HEADS = ("cls.", "lm_head.", "vocab_", "pooler.", "classifier.", "pre_classifier.")
_INDEX_TABLES = ("embeddings.position_ids", "embeddings.token_type_ids")  # older versions of transformers saved them


class Names(NamedTuple):
    """What a checkpoint calls the modules of its layers; the defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    mixer_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


_DISTILLED = Names(
    "transformer.layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)


def describe(b: SpecBuilder) -> ModelSpec:
    return _with_text_embedding(b, encoder(b, Names(), "bert."))


def describe_roberta(b: SpecBuilder) -> ModelSpec:
    """Its positions are counted on from the padding token's id."""
    first_position = b.config.get_int("pad_token_id", 1, minimum=0) + 1
    return _with_text_embedding(b, encoder(b, Names(), "roberta.", first_position))


def describe_distilled(b: SpecBuilder) -> ModelSpec:
    config = b.config
    config.get_choice("activation", ACTIVATIONS, "gelu")
    b = b.overriding(
        hidden_size=config.get_int("dim"),
        intermediate_size=config.get_int("hidden_dim"),
        num_hidden_layers=config.get_int("n_layers", maximum=4096),
        num_attention_heads=config.get_int("n_heads", maximum=4096),
        hidden_act=config.values.get("activation"),
    )
    return encoder(b, _DISTILLED, "distilbert.")


def head_dim(b: SpecBuilder) -> int:
    if b.hidden % b.heads:
        b.config.refuse("num_attention_heads", f"should divide the hidden size of {b.hidden}")
    return b.hidden // b.heads


def encoder(b: SpecBuilder, names: Names, prefix: str, first_position: int = 0) -> ModelSpec:
    """A norm that follows one branch is described as the norm that leads into the next."""
    config, hidden, heads = b.config, b.hidden, b.heads
    config.require_unset("is_decoder", "add_cross_attention")
    config.get_choice("position_embedding_type", {"absolute": None}, "absolute")
    inner, size = config.get_int("intermediate_size"), head_dim(b)
    activation = config.get_choice("hidden_act", ACTIVATIONS, "gelu")
    positions = config.get_int("max_position_embeddings", 512, minimum=first_position + 1)

    def norm(module: str) -> Norm:
        return Norm(module, hidden, config.get_float("layer_norm_eps", 1e-12), centered=True)

    layers, last_norm = [], norm("embeddings.LayerNorm")
    for at in (f"{names.layers}.{index}." for index in b.indices):
        qkv = Matrix(tuple(ModuleSlice(at + name, hidden) for name in names.qkv), hidden, bias=True)
        out = linear(at + names.out, hidden, hidden, bias=True)
        attention = Attention(qkv, out, heads, heads, size, size**-0.5, Rope(()), causal=False)
        up, down = linear(at + names.up, inner, hidden, bias=True), linear(at + names.down, hidden, inner, bias=True)
        mixing = Branch(last_norm, attention, normalized_residual=True)
        mlp = Branch(norm(at + names.mixer_norm), DenseMlp(up, down, activation), normalized_residual=True)
        layers.append(Layer((mixing, mlp)))
        last_norm = norm(at + names.mlp_norm)

    embedding = linear("embeddings.word_embeddings", config.get_int("vocab_size"), hidden)
    by_position = ModuleSlice("embeddings.position_embeddings", positions - first_position, first_position, positions)
    return ModelSpec(
        b.architecture,
        b.dtype,
        max_context=by_position.rows,
        embedding=embedding,
        layers=tuple(layers),
        final_norm=last_norm,
        head=embedding,
        position_embedding=Matrix((by_position,), hidden),
        unused_prefixes=_HEADS + _INDEX_TABLES,
        prefix_aliases=((prefix, ""),),
    )


def _with_text_embedding(b: SpecBuilder, spec: ModelSpec) -> ModelSpec:
    table = linear("embeddings.token_type_embeddings", b.config.get_int("type_vocab_size", 2), b.hidden)
    return replace(spec, text_embedding=table)
