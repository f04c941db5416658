"""The slots that hold LoRA adapters on the device."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.core.sequences import Adapter
from tonnage.kernels.interface import Backend, PackedMatrix
from tonnage.models.peft import PeftAdapter, read_adapter
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Failure
from tonnage.runner.loader.tensor_files import TensorFiles, as_float32, batches
from tonnage.spec.lora import lora_matrices
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights.layout import weight_bytes
from tonnage.spec.weights.tensors import Matrix, ModuleSlice


class LoraSlots:
    """An LRU cache of LoRA adapters: one that a step needs is read into the slot that was used longest ago."""

    def __init__(self, whole: ModelSpec, spec: ModelSpec, plan: RankPlan, backend: Backend) -> None:
        """`spec` is this rank's share of `whole`."""
        self._whole, self._backend, self._count = whole, backend, plan.step.adapter_slots
        self._slots: dict[Adapter, int] = {}  # the latest to be used comes last
        self.matrices: dict[Matrix, PackedMatrix] = {}
        memory, offset = backend.allocate(plan.buffers["adapters"]), 0
        for matrix in lora_matrices(spec, plan.layers):
            data = memory[offset : offset + weight_bytes(matrix, spec.dtype)]
            offset += len(data)
            self.matrices[matrix] = PackedMatrix(matrix, spec.dtype, data.reshape(matrix.count, -1), None, None)

    def bring(self, adapters: Sequence[Adapter | None]) -> tuple[list[int | None], list[Failure]]:
        """Each span's slot, and the spans whose adapter could not be read."""
        wanted, errors = dict.fromkeys(filter(None, adapters)), {}
        for adapter in [adapter for adapter in wanted if adapter in self._slots]:
            self._slots[adapter] = self._slots.pop(adapter)
        for adapter in (adapter for adapter in wanted if adapter not in self._slots):
            if len(self._slots) == self._count:
                del self._slots[next(iter(self._slots))]
            slot = min(set(range(self._count)).difference(self._slots.values()))
            try:
                self._load(adapter, slot)
                self._slots[adapter] = slot
            except TonnageError as error:
                errors[adapter] = str(error)
        failures = [Failure(span, errors[adapter]) for span, adapter in enumerate(adapters) if adapter in errors]
        return [self._slots.get(adapter) if adapter else None for adapter in adapters], failures

    def _load(self, adapter: Adapter, slot: int) -> None:
        stored = read_adapter(ModelFiles.open(adapter.folder), self._whole)
        _require_unchanged(adapter, stored)
        with contextlib.closing(TensorFiles(stored.name, stored.tensors)) as files:
            for matrix, packed in self.matrices.items():
                expert, first_row = replace(packed, spec=replace(matrix, count=1), data=packed.data[slot : slot + 1]), 0
                expert.data[:] = 0
                for part in matrix.parts:
                    if part.module in stored.tensors:
                        self._load_part(stored, files, expert, first_row, part)
                    first_row += part.rows
        _require_unchanged(adapter, stored)  # or the slot could hold a later version's weights

    def _load_part(
        self, stored: PeftAdapter, files: TensorFiles, to: PackedMatrix, first_row: int, part: ModuleSlice
    ) -> None:
        """A tensor of a lower rank than the slot's has fewer rows, or fewer columns."""
        tensor, matrix = stored.tensors[part.module], to.spec
        row_bytes = tensor.size_bytes // tensor.shape[0]
        rows = range(tensor.shape[0])[part.start : part.start + part.rows]
        for first, some in batches(rows, 4 * matrix.module_columns):
            data = np.empty(len(some) * row_bytes, np.uint8)
            files.read(part.module, some.start * row_bytes, data)
            values = as_float32(data, FLOAT_TYPES[tensor.dtype]).reshape(len(some), -1)
            if not np.isfinite(values).all():
                raise InputError(f"{stored.name}: {part.module} holds NaN or infinity; use an earlier checkpoint")
            values = values[:, matrix.first_column : matrix.first_column + matrix.columns]
            padded = np.zeros((len(some), matrix.columns), np.float32)
            padded[:, : values.shape[1]] = values * stored.scales.get(part.module, 1)
            self._backend.pack(to, first_row + first, padded.ravel().view(np.uint8), "fp32")


def _require_unchanged(adapter: Adapter, stored: PeftAdapter) -> None:
    if stored.digest() != adapter.digest:
        raise InputError(f"the adapter in {adapter.folder} changed while this request waited: send it again")
