"""Loads a checkpoint's weights without running them, and reads them back."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from tests.support.kernel_rig import Rig
from tests.support.model_runs import prepare
from tonnage.kernels.interface import PackedMatrix
from tonnage.kernels.torch_weights import weights_of
from tonnage.runner.loader.checkpoint import Checkpoint
from tonnage.runner.loader.weights import Loader
from tonnage.spec.sharding import shard
from tonnage.spec.weights.layout import bundle_bytes


def loaded(folder, build="reference", share=(0, 1), buffer_bytes=1 << 20):
    """{matrix: [member, output, input]}. A CPU build gives its quantized matrices only."""
    files, whole, plan, _ = prepare(folder)
    spec, rig = shard(whole, *share), Rig(build)
    buffers = {"load": buffer_bytes, "weights": sum(bundle_bytes([weight], spec.dtype) for weight in spec.weights)}
    stage = replace(plan.stages[0], buffers=buffers)
    with closing(Checkpoint(files.name, files.weight_paths(), whole)) as source:
        matrices = Loader(spec, stage, rig.backend, source).load(None, lambda _: None).matrices
    if build == "reference":
        return {m: torch.stack([weights_of(packed, i) for i in range(m.count)]) for m, packed in matrices.items()}
    return {m: torch.stack([_rows(rig, p, i) for i in range(m.count)]) for m, p in matrices.items() if m.quantized}


def _rows(rig, grouped, index):
    spec, order = grouped.spec.expert(index), None if grouped.order is None else grouped.order[index : index + 1]
    expert, out = (
        PackedMatrix(spec, grouped.dtype, grouped.data[index : index + 1], None, order),
        rig.normal(spec.rows, spec.columns),
    )
    rig.calls.embed(rig.tensor([spec.rows]), out, rig.tensor(spec.parts[0].start + np.arange(spec.rows)), expert)
    return torch.from_numpy(rig.run(out)[0])


def assert_equal(matrices, floats):
    """Each holds its cut of these tensors, exactly."""
    assert any(matrix.quantized for matrix in matrices)
    for matrix, values in matrices.items():
        for index in range(matrix.count):
            parts = matrix.expert(index).parts
            rows = torch.cat([floats[f"{part.module}.weight"][part.start : part.start + part.rows] for part in parts])
            expected = rows[:, matrix.first_column : matrix.first_column + matrix.columns]
            assert torch.equal(values[index], expected.T if matrix.transposed else expected), parts
