"""Routed experts off the device: what the host does at a layer's two hooks.

At the first, the layer's routes and input start on their way to the host, and a GPU goes on with the shared expert. At
the second, the CPU's kernels multiply the chosen experts, and their weighted sum goes back. Where those kernels are not
at hand, the chosen experts are copied to the device instead, and its own program multiplies them.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.cpu.check import checked_build
from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Backend, HostBytes, Program, Routes
from tonnage.layers.graph_builder import ExpertExchange, ExpertsChosen, ExpertsNeeded, GraphBuilder, Memory, Weights
from tonnage.layers.mlp import add_experts
from tonnage.planner.plan import ExpertPlan, RankPlan
from tonnage.runner.loader.checkpoint import TensorSource
from tonnage.runner.loader.weights import Loader, placed_matrices
from tonnage.runner.offload.expert_files import ExpertLayer, packed_files
from tonnage.runner.offload.expert_stores import ExpertCache, ExpertsInRam, ExpertStore, Wave
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import exchange_sections, expert_bytes
from tonnage.spec.weights.layout import matrix_sections, packed_bytes


def offloaded_experts(spec: ModelSpec, plan: RankPlan, backend: Backend, loader: Loader) -> "OffloadedExperts | None":
    if not plan.experts:
        return None
    return (CopiedExperts if plan.experts.copied else CpuExperts)(spec, plan, plan.experts, backend, loader)


class OffloadedExperts(ABC):
    """A rank's routed experts that are off its device. `load` comes before the decoder is recorded, `bind` after."""

    store: ExpertStore

    def __init__(self, spec: ModelSpec, plan: RankPlan, experts: ExpertPlan, backend: Backend, loader: Loader) -> None:
        self._spec, self._plan, self._experts, self._backend, self._loader = spec, plan, experts, backend, loader
        self._moes = {index: moe for index in experts.layers if (moe := spec.layers[index].moe)}
        self.exchange = backend.allocate_staged(plan.buffers["expert_exchange"])
        self._on_host = {
            index: ExpertExchange.within(self.exchange.host, np.ndarray.view, moe, plan.step.rows)
            for index, moe in self._moes.items()
        }
        self._routes_bytes = {i: sum(exchange_sections(moe, plan.step.rows)[:-1]) for i, moe in self._moes.items()}
        self._stream = backend.copy_stream()

    def load(self, source: TensorSource, weights: Weights, advance: Callable[[int], None]) -> None:
        experts, dtype = self._experts, self._spec.dtype
        naming = (self._spec.prefix_aliases, self._spec.interleaved_gate_up)
        layers = {
            index: ExpertLayer(
                num_experts=moe.router.rows,
                one_bytes=expert_bytes(moe, dtype),
                described=repr((moe.expert_matrices, dtype, naming)),
                pack=functools.partial(self._pack, index),
            )
            for index, moe in self._moes.items()
        }
        memory = self._allocate({**self._plan.buffers, **self._plan.host_buffers}["experts"])
        if experts.cache_slots:
            slots, folder = memory.reshape(experts.cache_slots, -1), self._plan.disk_folder
            files = packed_files(layers, folder, source.stamps(), experts.spill_bytes, slots[0], advance)
            self.store = ExpertCache(layers, slots, files)
        else:
            self.store = ExpertsInRam(layers, memory, advance)

    @abstractmethod
    def bind(self, hooks: Iterable[ExpertsNeeded]) -> None: ...

    def send(self, hook: ExpertsChosen, rows: int) -> None:
        """Start copying the layer's part of the exchange to the host. The step has at most so many rows."""
        size_bytes = self._routes_bytes[hook.layer]
        if not self._experts.copied:
            size_bytes += rows * self._on_host[hook.layer].vectors.strides[0]
        self._stream.wait_for_compute()
        self._stream.download(self.exchange.host[:size_bytes], self.exchange.device[:size_bytes])

    def bring(self, hook: ExpertsNeeded) -> dict[int, str]:
        """Returns the rows that chose an expert which could not be read, with why. Their results mean nothing."""
        self._stream.wait()
        routes = self._on_host[hook.layer].routes
        starts = routes.starts.tolist()
        order = routes.order[: starts[-1]].tolist()
        chosen = np.flatnonzero(routes.starts[1:] != routes.starts[:-1]).tolist()
        choices = {expert: order[starts[expert] : starts[expert + 1]] for expert in chosen}
        chosen.sort(key=lambda expert: choices[expert][-1])  # so that a cache keeps those of a prompt's last tokens
        failed: dict[int, str] = {}
        self._use(hook.layer, self.store.fetch(hook.layer, chosen, failed), choices)
        self._stream.make_compute_wait()
        top_k = routes.weights.shape[1]
        return {choice // top_k: why for expert, why in failed.items() for choice in choices[expert]}

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()
        vars(self).clear()

    @abstractmethod
    def _allocate(self, size_bytes: int) -> HostBytes: ...

    @abstractmethod
    def _pack(self, layer: int, expert: int, place: HostBytes) -> None: ...

    @abstractmethod
    def _use(self, layer: int, waves: Iterator[Wave], choices: dict[int, list[int]]) -> None:
        """`choices` has the numbers of each chosen expert's choices; see `Routes`."""


class CpuExperts(OffloadedExperts):
    """Experts that the CPU's kernels multiply where they lie, so that only activations cross the bus."""

    def __init__(self, spec: ModelSpec, plan: RankPlan, experts: ExpertPlan, backend: Backend, loader: Loader) -> None:
        super().__init__(spec, plan, experts, backend, loader)
        self._cpu = backend if plan.device == "cpu" else CpuBackend(plan.host_buffers, plan.threads, checked_build())
        # A wave is a grouped GEMM of its own, whose expert i is the wave's i-th, at the slot that `_wave_slots` gives.
        most = max(moe.router.rows for moe in self._moes.values())
        choices = plan.step.rows * max(moe.routing.top_k for moe in self._moes.values())
        self._wave = Routes(None, np.zeros(choices, np.int32), np.zeros(most + 1, np.int32))
        self._wave_slots, self._rows = np.zeros(most, np.int32), np.zeros(1, np.int32)
        self._programs: dict[int, tuple[Program, int, int]] = {}  # with where its GEMMs start and where they end

    def bind(self, hooks: Iterable[ExpertsNeeded]) -> None:
        weights, plan = Weights({}, {}, {}, {}, {}), replace(self._plan, buffers=self._plan.host_buffers)
        graph = GraphBuilder(self._spec, self._cpu, plan, weights, Memory(None, {"rows": self._rows}, None), None)
        for hook in hooks:
            moe, slots, buffers = self._moes[hook.layer], self.store.slots(hook.layer), hook.buffers
            firsts = placed_matrices([m.expert(0) for m in moe.expert_matrices], slots[0], self._spec.dtype, self._cpu)
            for matrix, first in zip(moe.expert_matrices, firsts, strict=True):
                weights.matrices[matrix] = replace(first, slots=self._wave_slots, slot_bytes=slots.shape[1])
            if self._cpu is not self._backend:
                buffers = {name: graph.tensor(moe.buffers[name]) for name in ("intermediate", "expert_out")}
            (routes, vectors), start = self._on_host[hook.layer], len(graph.kernels)
            add_experts(graph, vectors, None, moe, self._wave, buffers)
            self._programs[hook.layer] = graph.kernels, start, len(graph.kernels)
            graph.kernels.moe_combine(graph.rows, vectors, buffers["expert_out"], routes, "set")

    def _allocate(self, size_bytes: int) -> HostBytes:
        return allocate_host(size_bytes)

    def _pack(self, layer: int, expert: int, place: HostBytes) -> None:
        self._loader.load_expert(self._moes[layer], expert, self._cpu, place)

    def _use(self, layer: int, waves: Iterator[Wave], choices: dict[int, list[int]]) -> None:
        (program, start, end), (routes, vectors) = self._programs[layer], self._on_host[layer]
        self._rows[0] = rows = int(routes.starts[-1]) // routes.weights.shape[1]
        for wave in waves:
            order: list[int] = []
            ends = []
            for expert, _ in wave:
                order += choices[expert]
                ends.append(len(order))
            self._wave_slots[: len(wave)] = [slot for _, slot in wave]
            self._wave.order[: len(order)] = order
            self._wave.starts[1 : len(wave)] = ends[:-1]
            self._wave.starts[len(wave) :] = len(order)
            program.run(start, end)
        program.run(end, end + 1)
        sums = self.exchange.part(self._routes_bytes[layer], rows * vectors.strides[0])
        self._stream.upload(sums.device, sums.host)


class CopiedExperts(OffloadedExperts):
    """Experts in the device's own layout. The chosen ones are copied to their places in one layer's matrices."""

    def __init__(self, spec: ModelSpec, plan: RankPlan, experts: ExpertPlan, backend: Backend, loader: Loader) -> None:
        super().__init__(spec, plan, experts, backend, loader)
        self._staging = backend.allocate(plan.buffers["expert_staging"])
        self._sections = {index: list(self._sections_of(index)) for index in self._moes}

    def load(self, source: TensorSource, weights: Weights, advance: Callable[[int], None]) -> None:
        super().load(source, weights, advance)
        self._staging[:] = 0
        for moe in self._moes.values():
            placed = placed_matrices(moe.expert_matrices, self._staging, self._spec.dtype, self._backend)
            weights.matrices.update(zip(moe.expert_matrices, placed, strict=True))

    def bind(self, hooks: Iterable[ExpertsNeeded]) -> None:
        """The decoder has recorded their GEMMs."""

    def _sections_of(self, layer: int) -> Iterator[tuple[int, int, int]]:
        """For each matrix's values, biases and column order: where in a slot, where in the staging, and their size."""
        in_slot = in_staging = 0
        for matrix in self._moes[layer].expert_matrices:
            dtype = self._spec.dtype
            sizes = (packed_bytes(matrix, dtype), 4 * matrix.outputs, 4 * matrix.inputs)
            sections = (matrix_sections(matrix.expert(0), dtype), matrix_sections(matrix, dtype))
            for size, slot_section, staging_section in zip(sizes, *sections, strict=True):
                if slot_section:
                    yield in_slot, in_staging, size
                in_slot, in_staging = in_slot + slot_section, in_staging + staging_section

    def _allocate(self, size_bytes: int) -> HostBytes:
        return self._backend.allocate_pinned(size_bytes)

    def _pack(self, layer: int, expert: int, place: HostBytes) -> None:
        on_device = self._staging[: len(place)]
        on_device[:] = 0
        self._loader.load_expert(self._moes[layer], expert, self._backend, on_device)
        self._stream.wait_for_compute()
        self._stream.download(place, on_device)
        self._stream.wait()

    def _use(self, layer: int, waves: Iterator[Wave], choices: dict[int, list[int]]) -> None:
        slots = self.store.slots(layer)
        for wave in waves:
            for (expert, slot), (in_slot, in_staging, size) in itertools.product(wave, self._sections[layer]):
                start = in_staging + expert * size
                self._stream.upload(self._staging[start : start + size], slots[slot, in_slot : in_slot + size])
            if self._experts.cache_slots:  # the next wave may be read into these slots
                self._stream.wait()
