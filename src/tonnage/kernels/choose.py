"""Chooses the back end. Those that need torch are imported late, as that takes seconds."""

from collections.abc import Mapping, Sequence

from tonnage.core.options import DeviceKind, Options
from tonnage.core.packages import require_extra
from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.cpu.builds import choose_build
from tonnage.kernels.cpu.check import checked_build
from tonnage.kernels.cuda.choice import KernelChoice, offered
from tonnage.kernels.interface import Backend


def require_backend(kind: DeviceKind, options: Options) -> None:
    """Refuse a back end that is not installed. Start-up asks this before it downloads a weight."""
    if kind == "cuda":
        require_extra("cuda", "running on the GPU", otherwise="run on the CPU with --device cpu")
    elif options.backend == "cpu":
        choose_build()
    else:
        require_extra("reference", "the reference back end")


def choose_backend(
    kind: DeviceKind,
    options: Options,
    *,
    buffers: Mapping[str, int],
    threads: int,
    graph_sizes: Sequence[int],
    draft_graph_sizes: Sequence[int] = (),
    choice: KernelChoice | None = None,
) -> Backend:
    """`buffers` has the sizes of its scratch. The graph sizes are the rows of the steps that a GPU captures.

    `choice` has the GPU kernels that passed the self-test. Without one, all that are offered are used.
    """
    require_backend(kind, options)
    if kind == "cuda":
        from tonnage.kernels.cuda.backend import CudaBackend
        from tonnage.kernels.cuda.device import open_device

        device = open_device()
        return CudaBackend(device, buffers, graph_sizes, choice or offered(device.chip.architecture), draft_graph_sizes)
    if options.backend == "cpu":
        return CpuBackend(buffers, threads, checked_build())
    from tonnage.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend()
