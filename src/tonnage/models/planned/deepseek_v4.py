"""DeepSeek-V4 and V4.1: a short window beside compressed KV, in which one vector is both key and value.

In V4 each layer compresses its own. In V4.1 a few layers do, and those after them read theirs.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tonnage.core.sizes import ceil_div
from tonnage.models.planned.builder import MXFP4, OutlineBuilder, with_outlines
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.weights.formats import Affine
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

_DEFAULTS = {"n_shared_experts": 1, "sliding_window": 128, "index_head_dim": 128}
_RATES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_TABLE_FORMATS = {"fp8": Affine("fp8", 32, "mxfp8"), "mxfp4": MXFP4}


def describe_v4(b: OutlineBuilder) -> ModelSpec:
    return _model(_as_deepseek(b), _own_compression)


def describe_v41(b: OutlineBuilder) -> ModelSpec:
    b = _as_deepseek(b)
    return replace(_model(b, _shared_compression), ngram_tables=tuple(_engram_tables(b)))


def _as_deepseek(b: OutlineBuilder) -> OutlineBuilder:
    """Quantization settings name the modules as DeepSeek's checkpoints do, or as transformers does."""
    if b.is_fp8 and not (b.settings.has("expert_dtype") or b.config.has("expert_dtype")):
        b.assumptions.add("its experts have 4 bits, as its config has no expert_dtype (fp4 or fp8)")
        b = b.overriding(expert_dtype="fp4")
    if "ffn" in str(b.settings.values):
        b = b.with_names(mixer="attn", mlp="ffn", head="head")
    return b.with_defaults(**_DEFAULTS)


def _model(b: OutlineBuilder, compression: Callable[[OutlineBuilder, int], Iterator[Outline]]) -> ModelSpec:
    def layer(index: int) -> Layer:
        outlines = [*compression(b, index), b.hyper_connections(index)]
        return with_outlines(b.layer(index, _attention(b, index), b.experts_or_mlp(index)), outlines)

    return b.model(map(layer, b.indices))


def _attention(b: OutlineBuilder, index: int) -> Outline:
    """The heads' outputs are narrowed in groups, and then projected."""
    rank, groups, out_rank = (b.config.get_int(key) for key in ("q_lora_rank", "o_groups", "o_lora_rank"))
    width = b.heads * b.head_dim
    return Outline(
        replicated=(
            b.projection(index, "wq_a", rank),
            b.projection(index, "wkv", b.head_dim),
            b.vector(index, "norms_and_sinks", rank + b.head_dim + b.heads),
        ),
        heads=b.heads,
        by_head=(
            b.projection(index, "wq_b", width, rank),
            b.projection(index, "wo_a", groups * out_rank, width // groups),
        ),
        out=b.projection(index, "wo_b", b.hidden, groups * out_rank),
        kv_values=b.head_dim,
        window=b.config.get_int("sliding_window"),
    )


def _own_compression(b: OutlineBuilder, index: int) -> Iterator[Outline]:
    """A layer that compresses only a little has an indexer too, and its groups of tokens overlap."""
    if b.config.has("layer_types"):
        kind = b.config.get_list("layer_types").get_choice(f"layer_types[{index}]", {kind: kind for kind in _RATES})
        tokens = b.config.get_section("compress_rates").get_int(kind, _RATES[kind], minimum=0)
        is_sparse = kind == "compressed_sparse_attention"
    else:
        tokens = _ratio(b, index)
        is_sparse = tokens == _RATES["compressed_sparse_attention"]
    if not tokens:
        return
    sizes = {"compressor": b.head_dim}
    if is_sparse:
        sizes["indexer.compressor"] = b.config.get_int("index_head_dim")
        yield _index_queries(b, index)
    overlap = 2 if is_sparse else 1
    for name, size in sizes.items():
        weights = (
            b.floats(index, f"{name}.wkv_wgate", 2 * overlap * size),
            b.vector(index, f"{name}.ape_and_norm", (tokens * overlap + 1) * size),
        )
        yield Outline(weights, side_values=size / tokens)
    yield Outline(pending_tokens=overlap * tokens, pending_values=2 * overlap * sum(sizes.values()))


def _shared_compression(b: OutlineBuilder, index: int) -> Iterator[Outline]:
    config, size, tokens = b.config, b.head_dim, _ratio(b, index)
    has_indexer = index in b.numbers("index_source_layer_ids")
    if has_indexer:
        yield _index_queries(b, index)
    if tokens and index in b.numbers("kv_source_layer_ids"):
        width = 2 * size if tokens > 1 else size  # a gate weighs the tokens of a group
        weights = (b.floats(index, "compressor.wkv_wgate", width), b.vector(index, "compressor.norm", size))
        yield Outline(weights, side_values=size / tokens, pending_tokens=tokens - 1, pending_values=width)
        if has_indexer:
            key = config.get_int("index_head_dim")
            keys = (b.floats(index, "indexer.wk", key, size), b.vector(index, "indexer.k_norm", key))
            yield Outline(keys, side_values=key / tokens)
    if index in b.numbers("engram_layer_ids"):
        streams, looked_up = config.get_int("hc_mult", 4), _engram_heads(b) * config.get_int("engram_head_dim")
        gates = b.vector(index, "engram.gates", 2 * streams * b.hidden)
        yield Outline((b.projection(index, "engram.wkv", (streams + 1) * b.hidden, looked_up), gates))


def _ratio(b: OutlineBuilder, index: int) -> int:
    """The tokens that become one vector; 0 if the layer has only its window."""
    return b.config.get_list("compress_ratios").get_int(f"compress_ratios[{index}]", minimum=0, maximum=65536)


def _index_queries(b: OutlineBuilder, index: int) -> Outline:
    heads, size, rank = (b.config.get_int(key) for key in ("index_n_heads", "index_head_dim", "q_lora_rank"))
    return Outline(
        (b.projection(index, "indexer.wq_b", heads * size, rank), b.floats(index, "indexer.weights_proj", heads))
    )


def _engram_heads(b: OutlineBuilder) -> int:
    return (b.config.get_int("engram_max_ngram_size", minimum=2) - 1) * b.config.get_int("engram_n_heads")


def _engram_tables(b: OutlineBuilder) -> Iterator[Matrix]:
    """Each has a part for every hash of every length of n-gram."""
    stored = b.settings.get_choice("engram_embed_quant", _TABLE_FORMATS, "fp8") if b.settings.values else None
    layers, sizes = b.numbers("engram_layer_ids"), b.numbers("engram_num_embeddings")
    if len(sizes) < len(layers):
        b.config.refuse("engram_num_embeddings", f"should have an entry for each of the {len(layers)} engram_layer_ids")
    for index, rows in zip(layers, sizes, strict=False):
        part = ModuleSlice(b.at(index, "engram.embed"), ceil_div(rows, _engram_heads(b)), quantized=stored)
        yield Matrix((part,), b.config.get_int("engram_head_dim"), count=_engram_heads(b))
