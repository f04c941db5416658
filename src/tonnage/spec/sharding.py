"""Tensor-parallel sharding: a rank's shard is a `ModelSpec` of its own, whose matrices are slices of the whole.

Each body is cut so that its output is a partial sum, which the ranks all-reduce. The first rank's shard is the largest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tonnage.core.sizes import ceil_div
from tonnage.spec.layer import Body
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mixers import Attention, LatentAttention, LinearAttention, ShortConv
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.weights.tensors import Matrix, Vector

_UNIT = 32  # widths are cut at multiples of a kernel's block


class CannotShardError(Exception):
    """The model does not divide by the tensor-parallel size. The message completes "it cannot, as ..."."""


def shard(spec: ModelSpec, rank: int, size: int) -> ModelSpec:
    if size == 1:
        return spec
    sharder = _Sharder(rank, size)
    tokens, inputs = vocab_shard(spec, rank, size), spec.layer_inputs
    if inputs:
        inputs = replace(inputs, table=_column_parallel(inputs.table, tokens))
    return replace(
        spec,
        embedding=_column_parallel(spec.embedding, tokens),
        layer_inputs=inputs,
        ngram_tables=tuple(_column_parallel(t, sharder.units(t.rows, _UNIT, "table")) for t in spec.ngram_tables),
        layers=tuple(layer.map_bodies(sharder.body) for layer in spec.layers),
        head=_column_parallel(spec.head, tokens),
    )


def vocab_shard(spec: ModelSpec, rank: int, size: int) -> range:
    """The tokens whose embeddings and logits the rank has. `spec` may be any shard of the model."""
    return _Sharder(rank, size).units(spec.vocab_size, _row_unit(spec.head), "vocabulary")


class _Sharder:
    """Cuts each kind of body for one rank: by heads, or by the MLP's intermediate size."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def body(self, body: Body) -> Body:
        match body:
            case Attention():
                return self._attention(body)
            case LatentAttention():
                return self._latent_attention(body)
            case LinearAttention():
                return self._linear_attention(body)
            case GatedDeltaNet():
                return self._delta_net(body)
            case Mamba2():
                return self._mamba(body)
            case ShortConv():
                return self._short_conv(body)
            case DenseMlp():
                return self._mlp(body)
            case Moe():
                return self._moe(body)
            case Outline():
                return self._outline(body)
        return body  # every rank computes a `WholeBody` whole

    def units(self, width: int, unit: int, what: str) -> range:
        each, extra = divmod(ceil_div(width, unit), self._size)
        if not each:
            raise CannotShardError(f"its {what} of {width:,} is cut only at multiples of {unit}")
        start, stop = (unit * (rank * each + min(rank, extra)) for rank in (self._rank, self._rank + 1))
        return range(start, min(stop, width))

    def _heads(self, heads: int) -> range:
        if heads % self._size:
            raise CannotShardError(f"its {heads} attention heads do not divide by {self._size}")
        return range(self._rank * heads // self._size, (self._rank + 1) * heads // self._size)

    def _grouped_heads(self, heads: int, shared: int, what: str) -> tuple[range, range]:
        """The rank's heads, and those of the `shared` heads that they use. Several ranks may hold the same one."""
        own, group = self._heads(heads), heads // shared
        if shared % self._size and self._size % shared:
            raise CannotShardError(f"its {shared} {what} neither divide by {self._size} nor divide it")
        return own, range(own.start // group, ceil_div(own.stop, group))

    def _attention(self, spec: Attention) -> Attention:
        heads, kv_heads = self._grouped_heads(spec.heads, spec.kv_heads, "key-value heads")
        queries, keys = _scaled(heads, spec.qkv.parts[0].rows // spec.heads), _scaled(kv_heads, spec.head_dim)
        qkv = _column_parallel(spec.qkv, queries, *[keys] * (len(spec.qkv.parts) - 1))
        out = _row_parallel(spec.out, _scaled(heads, spec.head_dim))
        gate = spec.gate and _column_parallel(spec.gate, _scaled(heads, spec.head_dim))
        return replace(spec, qkv=qkv, out=out, gate=gate, heads=len(heads), kv_heads=len(kv_heads))

    def _latent_attention(self, spec: LatentAttention) -> LatentAttention:
        heads = self._heads(spec.heads)
        return replace(
            spec,
            query=_column_parallel(spec.query, _scaled(heads, spec.query.rows // spec.heads)),
            expand_keys=replace(spec.expand_keys.expert(heads.start), count=len(heads)),
            expand_values=replace(spec.expand_values.expert(heads.start), count=len(heads)),
            out=_row_parallel(spec.out, _scaled(heads, spec.expand_values.rows)),
        )

    def _linear_attention(self, spec: LinearAttention) -> LinearAttention:
        """The norm stays whole, as it spans the outputs of all heads."""
        heads = self._heads(spec.heads)
        values = _scaled(heads, spec.head_dim)
        qkv, gate, out = (
            _column_parallel(spec.qkv, _scaled(values, 3)),
            _column_parallel(spec.gate, values),
            _row_parallel(spec.out, values),
        )
        return replace(spec, qkv=qkv, decays=spec.decays[heads.start : heads.stop], gate=gate, out=out)

    def _delta_net(self, spec: GatedDeltaNet) -> GatedDeltaNet:
        heads, key_heads = self._grouped_heads(spec.heads, spec.key_heads, "key heads of linear attention")
        if spec.out_tile_heads > 1 and len(heads) % (spec.out_tile_heads * spec.group):
            raise CannotShardError(f"its quantized blocks span {spec.out_tile_heads} key heads of linear attention")
        keys, values = (spec.key_heads, spec.key_dim, key_heads), (spec.heads, spec.value_dim, heads)
        gates, groups = (spec.heads, 1, heads), spec.key_heads if spec.interleaved else 1
        return replace(
            spec,
            qkvz=_with_outputs(spec.qkvz, _head_rows(groups, keys, keys, values, values)),
            ba=_with_outputs(spec.ba, _head_rows(groups, gates, gates)),
            key_heads=len(key_heads),
            heads=len(heads),
            conv=_with_rows(spec.conv, _head_rows(groups, keys, keys, values)),
            a_log=_with_rows(spec.a_log, [heads]),
            dt_bias=_with_rows(spec.dt_bias, [heads]),
            out=_row_parallel(spec.out, _scaled(heads, spec.value_dim)),
        )

    def _mamba(self, spec: Mamba2) -> Mamba2:
        """By whole groups, as the norm spans a group's heads. Its weights stay whole."""
        if spec.groups % self._size:
            raise CannotShardError(f"its {spec.groups} groups of Mamba heads do not divide by {self._size}")
        heads, groups = self._heads(spec.heads), self._heads(spec.groups)
        x, b, dt = (spec.heads, spec.head_dim, heads), (spec.groups, spec.state_dim, groups), (spec.heads, 1, heads)
        channels = _head_rows(1, x, b, b)
        return replace(
            spec,
            in_proj=_with_outputs(spec.in_proj, _head_rows(1, x, x, b, b, dt)),
            groups=len(groups),
            heads=len(heads),
            conv=_with_rows(spec.conv, channels),
            conv_bias=spec.conv_bias and _with_rows(spec.conv_bias, channels),
            a_log=_with_rows(spec.a_log, [heads]),
            dt_bias=_with_rows(spec.dt_bias, [heads]),
            d=_with_rows(spec.d, [heads]),
            out=_row_parallel(spec.out, _scaled(heads, spec.head_dim)),
        )

    def _short_conv(self, spec: ShortConv) -> ShortConv:
        channels = self.units(spec.out.columns, _column_unit(spec.out), "convolution's width")
        return ShortConv(
            in_proj=_column_parallel(spec.in_proj, channels, channels, channels),
            conv=_with_rows(spec.conv, [channels]),
            conv_bias=spec.conv_bias and _with_rows(spec.conv_bias, [channels]),
            out=_row_parallel(spec.out, channels),
        )

    def _moe(self, spec: Moe) -> Moe:
        """Every rank holds the latent projections whole. The second takes a partial sum, so one rank adds its bias."""
        latent = spec.latent
        if latent and self._rank:
            latent = replace(latent, up=replace(latent.up, bias=False))
        shared = spec.shared and self._mlp(spec.shared)
        return replace(spec, experts=self._mlp(spec.experts), shared=shared, latent=latent)

    def _outline(self, spec: Outline) -> Outline:
        if not spec.by_head:
            return spec
        heads, kv_heads = self._grouped_heads(spec.heads, spec.kv_heads, "key-value heads")

        def cut(width: int, kept: range, count: int) -> range:
            return range(width * kept.start // count, width * kept.stop // count)

        return replace(
            spec,
            heads=len(heads),
            by_head=tuple(_column_parallel(m, cut(m.rows, heads, spec.heads)) for m in spec.by_head),
            out=spec.out and _row_parallel(spec.out, cut(spec.out.columns, heads, spec.heads)),
            kv_heads=len(kv_heads),
            by_kv_head=tuple(_column_parallel(m, cut(m.rows, kv_heads, spec.kv_heads)) for m in spec.by_kv_head),
        )

    def _mlp(self, spec: DenseMlp) -> DenseMlp:
        inner = self.units(spec.down.columns, math.lcm(_row_unit(spec.gate_up), _column_unit(spec.down)), "MLP width")
        gate_up = _column_parallel(spec.gate_up, *[inner] * len(spec.gate_up.parts))
        return replace(spec, gate_up=gate_up, down=_row_parallel(spec.down, inner))


def _scaled(indices: range, size: int) -> range:
    return range(indices.start * size, indices.stop * size)


def _head_rows(groups: int, *sections: tuple[int, int, range]) -> list[range]:
    """The runs of rows that a rank keeps. Each section has so many heads of some size, of which it keeps a range.

    The rows lie in `groups`, each with an equal share of every section's heads.
    """
    runs: list[range] = []
    start = 0
    for group in range(groups):
        for heads, size, kept in sections:
            share = range(group * heads // groups, (group + 1) * heads // groups)
            first = start + size * (max(kept.start, share.start) - share.start)
            stop = start + size * (min(kept.stop, share.stop) - share.start)
            if first < stop:
                follows = runs and runs[-1].stop == first
                runs.append(range(runs.pop().start if follows else first, stop))
            start += size * len(share)
    return runs


def _cut_stacked(pieces: Sequence[range], runs: Sequence[range]) -> Iterator[tuple[int, range]]:
    """What the runs keep of pieces that are stacked: the index of a piece, and a part of it."""
    start = 0
    for index, piece in enumerate(pieces):
        parts = (piece[max(0, run.start - start) : max(0, run.stop - start)] for run in runs)
        yield from ((index, part) for part in parts if part)
        start += len(piece)


def _with_outputs(matrix: Matrix, runs: Sequence[range]) -> Matrix:
    """Keeps these runs of its outputs, which may cut a part into several."""
    cuts = list(_cut_stacked([range(part.rows) for part in matrix.parts], runs))
    repeated = replace(matrix, parts=tuple(matrix.parts[index] for index, _ in cuts))
    return _column_parallel(repeated, *(cut for _, cut in cuts))


def _with_rows(vector: Vector, runs: Sequence[range]) -> Vector:
    shape = vector.stored_shape
    rows = tuple(part for _, part in _cut_stacked(vector.rows or [range(shape[0])], runs))
    return replace(vector, size=sum(map(len, rows)) * math.prod(shape[1:]), of_shape=shape, rows=rows)


def _row_unit(matrix: Matrix) -> int:
    return math.lcm(_UNIT, *(part.quantized.row_unit for part in matrix.parts if part.quantized))


def _column_unit(matrix: Matrix) -> int:
    return math.lcm(_UNIT, matrix.quantized.column_unit if matrix.quantized else 1)


def _column_parallel(matrix: Matrix, *cuts: range) -> Matrix:
    """Keeps a range of each part's outputs, which are its rows."""
    parts = zip(matrix.parts, cuts, strict=True)
    return replace(
        matrix, parts=tuple(replace(p, rows=len(c), start=p.start + c.start, of_rows=p.module_rows) for p, c in parts)
    )


def _row_parallel(matrix: Matrix, cut: range) -> Matrix:
    """Keeps a range of the inputs, which are its columns. The first rank adds the bias."""
    if quantized := matrix.quantized:
        if quantized.permuted:
            raise CannotShardError("act-order scatters each quantization group over all the columns")
        unit = _column_unit(matrix)
        if quantized.packing and (cut.start % unit or (cut.stop % unit and cut.stop < matrix.columns)):
            raise CannotShardError(f"that would split its quantization groups of {unit}")
    bias = matrix.bias and cut.start == 0
    return replace(matrix, columns=len(cut), first_column=cut.start, of_columns=matrix.columns, bias=bias)
