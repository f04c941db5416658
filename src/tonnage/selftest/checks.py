"""The self-test's child process: it runs cases on the GPU until one fails, and tells its parent of each call."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice, offered
from tonnage.kernels.cuda.device import open_device
from tonnage.kernels.interface import Backend, PackedMatrix
from tonnage.layers.graph_builder import Weights
from tonnage.runner.loader.weights import Loader
from tonnage.selftest import compare
from tonnage.selftest.cases import Case
from tonnage.selftest.decoder_check import Side, check_decoder
from tonnage.selftest.head_check import check_head, check_sampling, record_head
from tonnage.selftest.lockstep import Lockstep
from tonnage.selftest.memory import GuardedMemory
from tonnage.selftest.oracle import Oracle, experts_of, on_host, values_of
from tonnage.selftest.watch import Name, Watch, WatchedChoice, WrongResultError
from tonnage.selftest.weights import PatternWeights
from tonnage.spec.lora import lora_matrices
from tonnage.spec.weights.layout import packed_bytes


def run_cases(send: Callable[..., None], cases: Sequence[Case], banned: frozenset[Name], gpu: int) -> None:
    """`gpu` counts among the visible ones."""
    if torch.cuda.is_available():
        torch.cuda.set_device(gpu)
    for case in cases:
        send(granted=_run_on_device(send, case, banned))
        gc.collect()


def _run_on_device(send: Callable[..., None], case: Case, banned: frozenset[Name]) -> list[Name]:
    device = open_device()
    memory, watch = GuardedMemory(device.allocate), Watch(send, lambda: device.mark()())
    vars(device)["allocate"] = memory.allocate  # so that the kernels' scratch is guarded too
    choice: KernelChoice = WatchedChoice(offered(device.chip.architecture).enabled - banned, watch)
    with watch.testing("the back end, as it started"):
        backend = CudaBackend(device, case.plan.buffers, case.plan.graph_sizes, choice, case.plan.draft_graph_sizes)
    with closing(backend):
        check_case(case, backend, memory, watch)
    return list(watch.granted)


def check_case(case: Case, backend: Backend, memory: GuardedMemory, watch: Watch) -> None:
    """Raises a WrongResultError, or whatever a kernel raises. The back end's buffers come from `memory`."""
    source = PatternWeights(case.spec)
    with watch.testing("the packing of weights"):
        weights = Loader(case.spec, case.plan, backend, source).load(None, lambda _: None, repack=not case.streamed)
        _add_adapters(case, backend, source, weights)
        memory.check()
    oracle, limit = Oracle(source), compare.FP32 if case.spec.dtype == "fp32" else compare.SIXTEEN_BITS
    if case.kind == "head":
        recorders = record_head(case, backend, weights, watch), record_head(case, oracle, on_host(weights), None)
        check_head(case, *recorders, Lockstep(*recorders, memory, watch, limit))
        check_sampling(case, backend, oracle, memory, watch)
        return
    tested = Side(case, backend, weights, watch)
    check_decoder(case, tested, Side(case, oracle, on_host(weights), None), memory, watch, limit)
    if any(step.spilled for step in case.steps):
        _check_page_copies(backend, tested.pool, memory, watch)


def _add_adapters(case: Case, backend: Backend, source: PatternWeights, weights: Weights) -> None:
    dtype = case.spec.dtype
    for matrix in lora_matrices(case.spec, case.plan.layers):
        data = backend.allocate(matrix.count * packed_bytes(matrix, dtype)).reshape(matrix.count, -1)
        packed = weights.matrices[matrix] = PackedMatrix(matrix, dtype, data, None, None)
        for slot, expert in enumerate(experts_of(matrix)):
            values = values_of(source, expert).flatten().view(torch.uint8).numpy()
            backend.pack(replace(packed, spec=expert, data=data[slot : slot + 1]), 0, values, "fp32")


def _check_page_copies(backend: Backend, pool: torch.Tensor, memory: GuardedMemory, watch: Watch) -> None:
    slots = torch.tensor([1, 0], dtype=torch.int32, device=pool.device)
    staged, expected = backend.allocate(2 * pool.shape[1]).reshape(2, -1), pool[:2].flip(0)
    with watch.testing("copy_pages"):
        backend.copy_pages(pool, slots, staged, inward=False)
        backend.copy_pages(pool, slots.flip(0), staged, inward=True)
        if not (torch.equal(staged, expected) and torch.equal(pool[:2], expected)):
            raise WrongResultError("changed the pages that it copied")
        memory.check()
