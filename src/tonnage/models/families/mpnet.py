"""MPNet: RoBERTa, with a learned bias on each attention score, by the distance from the query to the key."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.families import bert
from tonnage.spec.layer import Body, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.weights.tensors import Vector

_NAMES = bert.Names(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    mixer_norm="attention.LayerNorm",
)
_BIAS = "encoder.relative_attention_bias.weight"
# transformers fixes these two, whatever the config says.
_BUCKETS, _FIRST_POSITION = 32, 2
_REACH = 91  # the distance at which the last bucket begins


def describe(b: SpecBuilder) -> ModelSpec:
    b.config.require_usual({"relative_attention_num_buckets": _BUCKETS}, f"Tonnage supports only {_BUCKETS}")
    spec = bert.encoder(b, _NAMES, "mpnet.", _FIRST_POSITION)
    rows = tuple(range(bucket, bucket + 1) for bucket in map(_bucket, range(-_REACH, _REACH + 1)))
    bias = Vector(_BIAS, b.heads * len(rows), of_shape=(_BUCKETS, b.heads), rows=rows)

    def with_bias(index: int, layer: Layer) -> Layer:
        def changed(body: Body) -> Body:
            return replace(body, distance_bias=replace(bias, copy=index)) if isinstance(body, Attention) else body

        return layer.map_bodies(changed)

    return replace(spec, layers=tuple(map(with_bias, b.indices, spec.layers)))


def _bucket(distance: int) -> int:
    """Distances below 8 have a bucket each, and every doubling from there has two. Later keys use the upper 16."""
    size = abs(distance)
    bucket = size if size < 8 else 7 + (size * size // 64).bit_length()
    return bucket + (_BUCKETS // 2 if distance > 0 else 0)
