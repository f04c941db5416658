"""Qwen3.8-Flash-Next: Qwen3.5 with an indexer, several residual streams, and a table of n-grams."""

from dataclasses import replace

from tonnage.models.common.builder import linear
from tonnage.models.families import qwen3_next
from tonnage.models.planned.builder import NVFP4, OutlineBuilder, with_outlines
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.weights.formats import Affine, WeightFormat
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Vector

_FP8 = Affine("fp8", None, "unpacked", block_rows=0)


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.with_defaults(num_experts=512, num_experts_per_tok=10, hc_count=4, hc_lowrank=320)
    spec = qwen3_next.model(b, interleaved=False)
    layers = (_extended(b, index, layer) for index, layer in enumerate(spec.layers))
    tables = (_ngram_table(b, index) for index in b.indices if _has_ngrams(b, index))
    return replace(spec, layers=tuple(layers), ngram_tables=tuple(tables))


def _extended(b: OutlineBuilder, index: int, layer: Layer) -> Layer:
    """The mixers of the streams take the place of the norms. One more follows the last layer."""
    names = ["attn_hyper_connection", "mlp_hyper_connection"]
    if index == b.indices[-1]:
        names.append("hyper_connection_mixer")
    outlines = [_stream_mixer(b, b.at(index, name)) for name in names]
    if layer.kv_cache:
        outlines.append(_indexer(b, index))
    if _has_ngrams(b, index):
        outlines.append(_ngram_gate(b, index))
    return with_outlines(Layer(tuple(replace(branch, norm=None) for branch in layer.branches)), outlines)


def _stream_mixer(b: OutlineBuilder, at: str) -> Outline:
    count, rank = b.config.get_int("hc_count", maximum=64), b.config.get_int("hc_lowrank")
    width = count * b.hidden
    matrices = linear(f"{at}.down", rank + count, width), linear(f"{at}.up", width, rank)
    return Outline((*(replace(m, kept_as="floats") for m in matrices), Vector(f"{at}.hc_norm", width)), streams=width)


def _indexer(b: OutlineBuilder, index: int) -> Outline:
    keys = ("n_heads", "kv_heads", "head_dim", "compress_ratio")
    heads, kv_heads, size, tokens = (b.config.get_int(f"indexer_{key}", maximum=4096) for key in keys)
    weights = (
        b.projection(index, "indexer.index_qk_proj", (heads + kv_heads) * size),
        b.vector(index, "indexer.norms", 2 * size),
    )
    return Outline(weights, side_values=kv_heads * size / tokens, pending_tokens=tokens, pending_values=kv_heads * size)


def _has_ngrams(b: OutlineBuilder, index: int) -> bool:
    return index + 1 in b.numbers("ple_layer_ids")


def _ngram_gate(b: OutlineBuilder, index: int) -> Outline:
    """It ends in a convolution, whose taps are as far apart as an n-gram is long."""
    config, at = b.config, b.at(index, "ple")
    looked_up, width = config.get_int("ple_embed_dim", b.hidden), config.get_int("hc_count") * b.hidden
    taps = config.get_int("ple_conv_kernel_size", 4, maximum=16)
    weights = (
        linear(f"{at}.key_proj", width, looked_up),
        linear(f"{at}.value_proj", b.hidden, looked_up),
        Vector(f"{at}.norms_and_conv", (3 + taps) * width),
    )
    return Outline(weights, pending_tokens=(taps - 1) * config.get_int("ngram_size", 3), pending_values=width)


def _ngram_table(b: OutlineBuilder, index: int) -> Matrix:
    """It has a part for every hash of every length of n-gram. Their rows are primes, a few above the base."""
    config = b.config
    heads = (config.get_int("ngram_size", 3, minimum=2) - 1) * config.get_int("heads_per_ngram", 8)
    rows = config.get_int("ngram_vocab_size_base", 20_000_000)
    part = ModuleSlice(b.at(index, "ple.ple_embedding.ngram_embedding"), rows, quantized=_table_format(b))
    return Matrix((part,), max(1, config.get_int("ple_embed_dim", b.hidden) // heads), count=heads)


def _table_format(b: OutlineBuilder) -> WeightFormat | None:
    """Unlike other tables, an FP8 checkpoint quantizes it, unless its settings list it as kept."""
    if b.config.has("ple_embedding_dtype"):
        stated: WeightFormat = b.config.get_choice("ple_embedding_dtype", {"float8_e4m3fn": _FP8, "nvfp4": NVFP4})
        return stated
    return _FP8 if b.is_fp8 and "ngram_embedding" not in str(b.settings.values) else None
