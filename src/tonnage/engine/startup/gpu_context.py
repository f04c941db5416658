"""Measures what CUDA and NCCL take of the GPUs, before the KV pool is sized."""

from dataclasses import replace

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import MIB
from tonnage.engine.loop.loop_process import LoopProcess
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.plan import Plan
from tonnage.spec.model import ModelSpec

# What comes after the measurement: the code of kernels, which loads on first use; cuBLAS's workspaces for the engine's
# thread; and the allocator's rounding of each buffer.
_STILL_TO_COME_BYTES = 192 * MIB


def with_measured_context(gpus: tuple[Gpu, ...], loop: LoopProcess | None = None) -> tuple[Gpu, ...]:
    """For one rank, in the process that will run it: the loop's, or else this one. Its figure is taken for all GPUs."""
    free_bytes = loop.call(_measure_here) if loop else _measure_here()
    if free_bytes is None:
        return gpus
    return tuple(_with_context(gpu, gpus[0].free_bytes - free_bytes) for gpu in gpus)


def with_measured_ranks(
    gpus: tuple[Gpu, ...], files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options
) -> tuple[Gpu, ...]:
    """For ranks in processes of their own. Ray may give a rank another GPU next time, so there the largest count."""
    from tonnage.parallel.measure import measure_ranks
    from tonnage.parallel.worker import RankMemory, WorkerSetup

    measured = measure_ranks(WorkerSetup(files, spec, plan, options, only_measures=True))
    if options.on_ray:
        _, contexts, exchanges = zip(*measured, strict=True)
        measured = [RankMemory(gpu.free_bytes, max(contexts), max(exchanges)) for gpu in gpus]
    used = [
        replace(_with_context(gpu, context), free_bytes=min(gpu.free_bytes, free), nccl_bytes=nccl)
        for gpu, (free, context, nccl) in zip(gpus, measured, strict=False)
    ]
    return (*used, *gpus[len(used) :])


def _with_context(gpu: Gpu, measured_bytes: int) -> Gpu:
    """With unified memory, CUDA counts the page cache as used, so the measurement says nothing."""
    if gpu.unified:
        return gpu
    return replace(gpu, context_bytes=max(gpu.context_bytes, max(0, measured_bytes) + _STILL_TO_COME_BYTES))


def _measure_here() -> int | None:
    from tonnage.kernels.cuda.device import free_bytes_beside_context

    return free_bytes_beside_context()
