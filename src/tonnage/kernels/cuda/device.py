"""The CUDA device: all that only a GPU can run, and its stand-in for Triton's interpreter."""

import contextlib
import functools
import gc
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import triton

from tonnage.core.errors import DoesNotFitError, TonnageError
from tonnage.core.process import finalize_in_this_process
from tonnage.core.sizes import format_bytes
from tonnage.kernels.cuda.choice import KernelChoice, builtin
from tonnage.kernels.cuda.libraries.calls import CudaLibraries, Libraries
from tonnage.kernels.cuda.libraries.stand_ins import StandInLibraries
from tonnage.kernels.host_memory import HostCopyStream, allocate_host
from tonnage.kernels.interface import CopyStream, HostBytes
from tonnage.kernels.pinning import PinnedMemory, pieces

Grid = tuple[int, int, int]
# Starts a kernel on a grid, with all its arguments in order.
Start = Callable[[Grid, Sequence[object]], None]


class Chip(NamedTuple):
    """A GPU's properties, by which tiles and launch grids are chosen."""

    name: str
    architecture: int  # 90 is sm_90
    processors: int
    shared_bytes: int  # the most that one program may use


class Device(Libraries, Protocol):
    """What the GPU back end needs of CUDA. Work is started in order, and nothing waits for it unless it says so."""

    chip: Chip
    place: torch.device
    choice: KernelChoice  # our own kernels, until the back end sets another

    def allocate(self, size_bytes: int) -> torch.Tensor:
        """Zeroed."""

    def allocate_pinned(self, size_bytes: int) -> HostBytes: ...

    def compile(self, kernel: Any, arguments: Sequence[object], warps: int, stages: int) -> Start:
        """Later arguments must have the types of these, and their alignment where the kernel is specialized on it."""

    def multiply(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        """out = x weights^T, summed in fp32. `out` is fp32, or of the others' type."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for all that has been started so far."""

    def copy_stream(self) -> CopyStream: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A function that does the same work in one launch, or None for lack of memory. The work has run before."""

    def trim(self) -> None:
        """Give the driver back what was freed."""

    def close(self) -> None: ...


def open_device(gpu: int | None = None) -> Device:
    """The current GPU, unless `gpu` makes another current."""
    if triton.knobs.runtime.interpret:
        return InterpretedDevice()
    if not torch.version.cuda:
        raise TonnageError(
            f"torch {torch.__version__} was built without CUDA: pip uninstall torch, then pip install torch; "
            "or run on the CPU with --device cpu"
        )
    try:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        return CudaDevice()
    except (RuntimeError, AssertionError, subprocess.CalledProcessError) as error:
        cause = " ".join(str(error).split())[:300]
        raise TonnageError(
            f"CUDA did not start ({cause}). It needs a driver for CUDA {torch.version.cuda}, 1 GiB free on the GPU, "
            "and for Triton, a C compiler and Python's headers; or run on the CPU with --device cpu"
        ) from None


class CudaDevice(CudaLibraries):
    """The `Device` that is this process's current GPU."""

    choice = builtin()

    def __init__(self) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        gpu = torch.cuda.get_device_properties(self.place)
        shared_bytes = triton.runtime.driver.active.utils.get_device_properties(self.place.index)["max_shared_mem"]
        self.chip = Chip(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)
        self._pinned = PinnedMemory(functools.partial(_register, self.place), _unregister)
        self._unpin = finalize_in_this_process(self, functools.partial(_unpin, self.place, self._pinned))
        self._capturing = torch.cuda.Stream(self.place)  # the default stream cannot be captured
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._start_cublas()

    def allocate(self, size_bytes: int) -> torch.Tensor:
        try:
            return torch.zeros(size_bytes, dtype=torch.uint8, device=self.place)
        except torch.OutOfMemoryError:
            free = format_bytes(torch.cuda.mem_get_info(self.place)[0])
            raise DoesNotFitError(
                f"the {self.chip.name} has {free} free, and the plan needs {format_bytes(size_bytes)} more; if another "
                "program took memory since the plan was made, start again, or leave it room with --gpu-memory-limit"
            ) from None

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        """Registered by hand, as torch's pinned allocator rounds sizes up to a power of two."""
        return self._pinned.allocate(size_bytes)

    def compile(self, kernel: Any, arguments: Sequence[object], warps: int, stages: int) -> Start:
        compiled = compile_within(self.chip, kernel, arguments, warps, stages)
        compiled[1, 1, 1]  # loads it now, as that is not allowed during a capture
        return lambda grid, values: compiled[grid](*values)

    def multiply(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        if out.dtype == x.dtype:
            torch.mm(x, weights.T, out=out)
        else:
            torch.mm(x, weights.T, out_dtype=out.dtype, out=out)

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.place))
        return event.synchronize

    def copy_stream(self) -> CopyStream:
        return _CudaCopyStream(self.place)

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        torch.cuda.synchronize(self.place)
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._capturing):
                # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
                graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            if any("out of memory" in str(cause) for cause in (error, error.__context__)):
                return None
            raise
        return graph.replay

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def close(self) -> None:
        self._unpin()
        gc.collect()
        self.trim()

    def _start_cublas(self) -> None:
        """It takes a workspace for each stream on first use, which must come before a capture."""
        x = torch.zeros(64, 64, dtype=torch.float16, device=self.place)
        for stream in (torch.cuda.current_stream(self.place), self._capturing):
            torch.cuda.synchronize(self.place)
            with torch.cuda.stream(stream):
                self.multiply(torch.empty_like(x, dtype=torch.float32), x, x)
        torch.cuda.synchronize(self.place)


def _register(place: torch.device, address: int, size_bytes: int) -> str | None:
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(address, size_bytes, 0)
    if status == runtime.cudaError.success:
        return None
    # CUDA keeps the error for the next check. torch has no call that clears it, but checks after each of its kernels.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=place)
    return str(runtime.cudaGetErrorString(status))


def _unregister(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def _unpin(place: torch.device, pinned: PinnedMemory) -> None:
    if pinned:
        torch.cuda.synchronize(place)
        pinned.release()


class _CudaCopyStream:
    """A stream of its own."""

    def __init__(self, place: torch.device) -> None:
        self._place, self._stream = place, torch.cuda.Stream(place)

    def upload(self, target: torch.Tensor, source: HostBytes) -> None:
        for piece in pieces(source):
            self._copy(target[piece], torch.from_numpy(source[piece]))

    def download(self, target: HostBytes, source: torch.Tensor) -> None:
        for piece in pieces(target):
            self._copy(torch.from_numpy(target[piece]), source[piece])

    def wait_for_compute(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._place))

    def make_compute_wait(self) -> None:
        torch.cuda.current_stream(self._place).wait_stream(self._stream)

    def wait(self) -> None:
        torch.cuda.set_device(self._place)
        self._stream.synchronize()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        torch.cuda.set_device(self._place)  # a new thread starts on the first GPU, and would make a context there
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)


def compile_within(chip: Chip, kernel: Any, arguments: Sequence[object], warps: int, stages: int) -> Any:
    """Tiles are sized for the shapes of known models. Where another shape needs more room, it gets fewer stages."""
    for fewer in range(stages, 0, -1):
        compiled = kernel.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=fewer)
        if compiled.metadata.shared <= chip.shared_bytes:
            return compiled
    raise TonnageError(
        f"at this model's shapes, the kernel {compiled.name} needs {format_bytes(compiled.metadata.shared)} of shared "
        f"memory, and the {chip.name} has {format_bytes(chip.shared_bytes)}; use a 16-bit --dtype, or --device cpu"
    )


class InterpretedDevice(StandInLibraries):
    """The `Device` for Triton's interpreter: host memory, and kernels that run at once. It takes an H100's tiles."""

    chip = Chip("Triton's interpreter", 90, 2, 227 * 1024)
    place = torch.device("cpu")
    choice = builtin()

    def allocate(self, size_bytes: int) -> torch.Tensor:
        return torch.from_numpy(allocate_host(size_bytes))

    def allocate_pinned(self, size_bytes: int) -> HostBytes:
        return allocate_host(size_bytes)

    def compile(self, kernel: Any, arguments: Sequence[object], warps: int, stages: int) -> Start:
        return lambda grid, values: kernel[grid](*values)

    def multiply(self, out: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> None:
        out.copy_(x.float() @ weights.float().T)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def copy_stream(self) -> CopyStream:
        return HostCopyStream()

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        return work

    def trim(self) -> None:
        """It caches no memory."""

    close = trim


def free_bytes_beside_context(gpu: int | None = None) -> int | None:
    """What is free on the GPU once CUDA and cuBLAS have started; None under the interpreter."""
    return free_device_bytes() if isinstance(open_device(gpu), CudaDevice) else None


def free_device_bytes() -> int:
    """On the current GPU, with what torch has cached given back."""
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])
