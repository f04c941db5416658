"""What a decode step of one request reads in each layer. The estimate of its speed follows from that."""

from collections.abc import Iterable
from typing import NamedTuple

from tonnage.core.options import FloatType
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import PagedMixer
from tonnage.spec.weights.layout import weight_bytes
from tonnage.spec.weights.tensors import Matrix, Weight


class WeightReads(NamedTuple):
    """Some weights, by their kind: the bytes of the floats, and the counts and bytes of those that are quantized."""

    float_bytes: float
    quantized_bytes: float
    wide_codes: float  # weights of a byte or more
    narrow_codes: float

    @property
    def size_bytes(self) -> float:
        return self.float_bytes + self.quantized_bytes


class LayerReads(NamedTuple):
    """One layer's part of the step."""

    dense: WeightReads
    experts: WeightReads  # the routed ones that a token chooses
    chosen_share: float  # of all the routed ones
    state_bytes: int
    key_bytes: int  # of the KV cache for each token that it attends to, in 16 bits or more
    key_products: int  # multiply-adds for each such token
    window: int | None


def layer_reads(spec: ModelSpec, layer: Layer, kv_value_bytes: int) -> LayerReads:
    moe, kv, key_values, key_products = layer.moe, layer.kv_cache, 0, 0
    routed, chosen_share = (moe.expert_matrices, moe.routing.top_k / moe.router.rows) if moe else ((), 0.0)
    if kv:
        key_values = kv.shape.heads * kv.shape.size * (1 if kv.shape.latent else 2)
        heads = layer.mixer.heads if isinstance(layer.mixer, PagedMixer) else kv.shape.heads
        key_products = heads * (kv.shape.size + (kv.shape.latent or kv.shape.size))
    return LayerReads(
        dense=weight_reads(layer.dense_weights, spec.dtype),
        experts=weight_reads(routed, spec.dtype, chosen_share),
        chosen_share=chosen_share,
        state_bytes=sum(state.blocks * state.block_bytes for state in layer.states.values()),
        key_bytes=key_values * max(2, kv_value_bytes),
        key_products=key_products,
        window=kv.window if kv else None,
    )


def weight_reads(weights: Iterable[Weight], dtype: FloatType, share: float = 1.0) -> WeightReads:
    """Of this `share` of each weight."""
    float_bytes = quantized_bytes = wide_codes = narrow_codes = 0.0
    for weight in weights:
        size_bytes = weight_bytes(weight, dtype)
        if not (isinstance(weight, Matrix) and weight.quantized):
            float_bytes += share * size_bytes
            continue
        quantized_bytes += share * size_bytes
        if size_bytes >= weight.parameters:
            wide_codes += share * weight.parameters
        else:
            narrow_codes += share * weight.parameters
    return WeightReads(float_bytes, quantized_bytes, wide_codes, narrow_codes)
