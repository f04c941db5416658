"""Picks the back end."""

from tonnage.core.errors import TonnageError
from tonnage.core.options import Options
from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.interface import Backend
from tonnage.planner.plan import RankPlan


def choose_backend(plan: RankPlan, options: Options) -> Backend:
    if options.backend == "cpu":
        return CpuBackend(plan.buffers, plan.threads)
    try:
        from tonnage.kernels.reference.backend import ReferenceBackend  # imports torch, which takes seconds
    except ImportError as error:
        raise TonnageError(f"the reference back end needs torch ({error}): pip install torch") from None
    return ReferenceBackend()
