"""Where a model takes LoRA adapters: y = W x + B A x, with a slot for each adapter that a step can use."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.spec.layer import Body, Projection
from tonnage.spec.model import AdapterSlots, ModelSpec
from tonnage.spec.sublayers.buffers import Arena, Buffer
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mixers import Attention, LatentAttention, ShortConv
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.tensors import Matrix, ModuleSlice


class LowRank(NamedTuple):
    """The LoRA weights of one matrix. They run through the experts' grouped GEMM, with an expert for each slot.

    An adapter of a lower rank is padded with zeros.
    """

    down: Matrix  # the A of each of the matrix's parts
    ups: tuple[Matrix, ...]  # the B of each

    @property
    def buffer(self) -> Buffer:
        """A x, for each row's one choice."""
        return Buffer(Arena.LORA, (1, self.down.rows))


def with_adapter_slots(spec: ModelSpec, slots: AdapterSlots) -> ModelSpec:
    """An adapter adds to a gate before its activation, so the GEMM can no longer do the gating."""
    if spec.pooler:
        raise InputError(
            "--enable-lora is for models that generate text: merge the adapter into this one", "enable_lora"
        )
    adapted = set(adapted_matrices(spec, range(len(spec.layers))))
    spec = map_matrices(spec, lambda matrix: replace(matrix, gated=False) if matrix in adapted else matrix)
    return replace(spec, adapter_slots=slots)


def adapted_matrices(spec: ModelSpec, layers: range) -> Iterator[Matrix]:
    for index in layers:
        for body in spec.layers[index].bodies:
            yield from _adapted_in(body)


def low_ranks(spec: ModelSpec, layers: range) -> dict[Matrix, LowRank]:
    """`spec` may be a rank's shard. Of a row-parallel shard, B A x is a partial sum, as W x is."""
    slots = spec.adapter_slots
    return {matrix: _low_rank(matrix, slots) for matrix in adapted_matrices(spec, layers)} if slots else {}


def lora_matrices(spec: ModelSpec, layers: range) -> list[Matrix]:
    return [matrix for down, ups in low_ranks(spec, layers).values() for matrix in (down, *ups)]


def _adapted_in(body: Body | None) -> tuple[Matrix, ...]:
    """Not the grouped matrices of experts or heads, nor lightning attention, whose GEMMs end in an activation."""
    match body:
        case Attention():
            return body.qkv, body.out, *filter(None, [body.gate])
        case LatentAttention():
            return *filter(None, [body.query_down]), body.query, body.latent, body.out
        case GatedDeltaNet():
            return body.qkvz, body.ba, body.out
        case Mamba2() | ShortConv():
            return body.in_proj, body.out
        case DenseMlp():
            return body.gate_up, body.down, *filter(None, [body.output_gate])
        case Moe():
            return _adapted_in(body.shared) + ((body.latent.down, body.latent.up) if body.latent else ())
        case Projection():
            return (body.matrix,)
    return ()


def _low_rank(matrix: Matrix, slots: AdapterSlots) -> LowRank:
    downs = tuple(ModuleSlice(f"{part.module}.lora_A", slots.rank) for part in matrix.parts)
    ups = (ModuleSlice(f"{part.module}.lora_B", part.rows, part.start, part.of_rows) for part in matrix.parts)
    return LowRank(
        Matrix(
            downs, matrix.columns, count=slots.count, first_column=matrix.first_column, of_columns=matrix.of_columns
        ),
        tuple(Matrix((up,), slots.rank, count=slots.count) for up in ups),
    )
