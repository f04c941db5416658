"""Picks the back end. Those that need torch are imported late, as that takes seconds."""

from importlib.util import find_spec

from tonnage.core.errors import TonnageError
from tonnage.core.options import Options
from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.interface import Backend
from tonnage.planner.plan import RankPlan


def choose_backend(plan: RankPlan, options: Options) -> Backend:
    if plan.step.on_gpu:
        require_gpu_packages()
        from tonnage.kernels.cuda.backend import CudaBackend
        from tonnage.kernels.cuda.device import open_device

        return CudaBackend(open_device(), plan.buffers, plan.graph_sizes)
    if options.backend == "cpu":
        return CpuBackend(plan.buffers, plan.threads)
    try:
        from tonnage.kernels.reference.backend import ReferenceBackend
    except ImportError as error:
        raise TonnageError(f"the reference back end needs torch ({error}): pip install torch") from None
    return ReferenceBackend()


def require_gpu_packages() -> None:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise TonnageError(
            f"running on the GPU needs {' and '.join(missing)}: pip install torch triton, "
            "or run on the CPU with --device cpu"
        )
