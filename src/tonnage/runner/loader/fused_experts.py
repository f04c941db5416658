"""Fused expert tensors: `experts.gate_up_proj` and `experts.down_proj`, each of which holds all of a layer's experts.

Experts without a gate have `experts.up_proj` in place of the first.
They are presented as the tensors of one module for each expert and projection, so the loader reads only one layout.
"""

import math
import re
from collections.abc import Iterator

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import StoredTensor
from tonnage.runner.loader.tensor_files import CHECK_CONFIG, TensorFiles, TensorView
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.weights.formats import CodeFormat
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

# What follows `gate_up_proj` or `down_proj` in a fused tensor's name, and that tensor's name in an expert's module.
_SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",  # MXFP4
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",  # FP8
    "_packed": "weight_packed",  # compressed-tensors
    "_scale": "weight_scale",
    "_zero_point": "weight_zero_point",
    "_global_scale": "weight_global_scale",
    "_weight_scale": "weight_scale",  # ModelOpt
    "_weight_scale_2": "weight_scale_2",
}


def split_fused_experts(files: TensorFiles, spec: ModelSpec) -> None:
    """Replaces each fused tensor among `files.tensors` with views of it."""
    _restore_names(files, spec)
    for experts in (body.experts for body in spec.bodies if isinstance(body, Moe)):
        parent = experts.down.parts[0].module.partition(".{}")[0]
        first = "gate_up_proj" if len(experts.gate_up.parts) == 2 else "up_proj"
        matrices = {f"{parent}.{first}": experts.gate_up, f"{parent}.down_proj": experts.down}
        transposed = _is_transposed(files, matrices)
        for stem, matrix in matrices.items():
            modules = list(dict.fromkeys(part.module for part in matrix.parts))
            files.tensors.pop(f"{stem}_shape", None)  # of the codes before they were packed, which the spec gives
            for suffix, own in _SUFFIXES.items():
                if (name := stem + suffix) not in files.tensors:
                    continue
                if len(modules) > 1:
                    _require_separable(files, name, matrix.parts[0], spec.interleaved_gate_up)
                views = _views(files, name, matrix.count, len(modules), transposed, spec.interleaved_gate_up)
                for expert, part, view in views:
                    view_name = f"{modules[part].format(expert)}.{own}"
                    if files.tensors.setdefault(view_name, view) is not view:
                        raise InputError(f"{files.model} has both {name} and {view_name}: remove the stale files")
                del files.tensors[name]


def _restore_names(files: TensorFiles, spec: ModelSpec) -> None:
    """Gives the tensors of experts the names of the published model, where a tool saved them under others."""
    modules = (body.experts.down.parts[0].module for body in spec.bodies if isinstance(body, Moe))
    module = next(modules, "")
    if ".block_sparse_moe." in module:  # transformers 5 calls that block `mlp` when it saves fused experts
        theirs, ours = ".mlp.", ".block_sparse_moe."
    elif re.search(r"\d\.experts\.", module):  # the first quantized copies of Gemma 4 have a block around them
        theirs, ours = ".moe.experts.", ".experts."
    else:
        return
    for name in [name for name in files.tensors if theirs in name and not name.startswith(spec.unused_prefixes)]:
        if (restored := name.replace(theirs, ours)) not in files.tensors:
            files.tensors[restored] = files.tensors.pop(name)


def _require_separable(files: TensorFiles, name: str, gate: ModuleSlice, interleaved: bool) -> None:
    """Adjacent outputs may share a block's scale, or a word of zero points. Those must be all the gate's, or up's."""
    if not isinstance(stored := gate.quantized, CodeFormat):
        return
    packs_zeros = stored.zero_points and stored.packing == "pack_quantized" and stored.block_rows == 1
    sharing = stored.word_codes if packs_zeros else stored.row_unit
    if sharing > 1 and (interleaved or gate.rows % sharing):
        raise InputError(
            f"{files.model}: in {name}, outputs of gate and up share scales or zero points, in runs of {sharing}, "
            "which Tonnage cannot read: use a checkpoint with a module for each expert, or another format"
        )


def _is_transposed(files: TensorFiles, matrices: dict[str, Matrix]) -> bool:
    """Whether they are [expert, input, output]. One of the two may be square, but never both, so the pair decides."""
    stored = {name: files.tensors[name] for name in matrices if name in files.tensors}

    def fits(name: str, transposed: bool) -> bool:
        matrix, tensor = matrices[name], stored[name]
        rows = sum({part.module: part.module_rows for part in matrix.parts}.values())
        columns = matrix.module_columns // (2 if tensor.dtype == "U8" else 1)  # FP4 has two values in a byte
        return tensor.shape == ((matrix.count, columns, rows) if transposed else (matrix.count, rows, columns))

    for transposed in (False, True):
        if all(fits(name, transposed) for name in stored):
            return transposed
    shapes = " and ".join(f"{name} has shape {list(tensor.shape)}" for name, tensor in stored.items())
    raise InputError(f"{files.model}: {shapes}, which does not fit the sizes of its experts: {CHECK_CONFIG}")


def _views(
    files: TensorFiles, name: str, experts: int, parts: int, transposed: bool, interleaved: bool
) -> Iterator[tuple[int, int, TensorView]]:
    """For each expert, those of its `parts`, which divide the outputs between them: the gate's, then up's."""
    tensor = files.tensors[name]
    if math.prod(tensor.shape) == 1:  # one scale for all
        yield from ((e, part, _view(tensor, name, (), 0, 1)) for e in range(experts) for part in range(parts))
        return
    if tensor.shape[0] != experts or not tensor.size_bytes:
        raise InputError(f"{files.model}: {name} has shape {list(tensor.shape)}, for {experts} experts: {CHECK_CONFIG}")
    values = math.prod(tensor.shape[1:])
    transposed = transposed and len(tensor.shape) == 3
    outputs = 1 if values == 1 else tensor.shape[2 if transposed else 1]
    if outputs > 1 and outputs % parts:
        raise InputError(f"{files.model}: {name} has shape {list(tensor.shape)}, which has no halves for gate and up")
    rows, columns = max(1, outputs // parts), values // outputs
    output_stride, column_stride = (1, outputs) if transposed else (columns, 1)
    shape = (rows, columns) if len(tensor.shape) > 2 else (rows,)
    for expert in range(experts):
        for part in range(parts):
            first, step = (0, 1) if outputs == 1 else (part, parts) if interleaved else (part * rows, 1)
            start = expert * values + first * output_stride
            yield expert, part, _view(tensor, name, shape, start, step * output_stride, column_stride)


def _view(
    tensor: StoredTensor, name: str, shape: tuple[int, ...], start: int, row_stride: int, column_stride: int = 1
) -> TensorView:
    size = tensor.size_bytes // math.prod(tensor.shape)
    offset, size_bytes = tensor.offset + start * size, math.prod(shape) * size
    return TensorView(tensor.path, tensor.dtype, shape, offset, size_bytes, name, row_stride, column_stride)
