"""Memory budgets: how much of the host's memory, and of each GPU's, a plan may take."""

from typing import NamedTuple

from tonnage.core.options import Options
from tonnage.core.sizes import MIB
from tonnage.planner.hardware.detect import Gpu, Hardware
from tonnage.planner.memory.allowances import CUDA_CONTEXT_BYTES, NCCL_BYTES

DEFAULT_GPU_UTILIZATION = 0.9
# Left free on a GPU that is filled to the brim, for the driver and for a display.
_GPU_MARGIN_BYTES = 512 * MIB


class DeviceBudget(NamedTuple):
    """The memory that a plan may take on one device, and what the runtime takes of it."""

    name: str
    budget_bytes: int
    ceiling_bytes: int  # how far the ladder may raise the budget
    runtime_bytes: int


def host_budget_bytes(hardware: Hardware, options: Options) -> int:
    ram_share = None if hardware.gpus else options.gpu_memory_utilization
    limits = (options.memory_limit, int(ram_share * hardware.total_bytes) if ram_share else None)
    return min([hardware.available_bytes, *(limit for limit in limits if limit is not None)])


def default_pool_bytes(hardware: Hardware, options: Options) -> int | None:
    """The most that a CPU's KV pool takes if no flag sets a limit. A prefix cache fills its pool, and keeps it."""
    if hardware.gpus or options.memory_limit is not None or options.gpu_memory_utilization is not None:
        return None
    return hardware.available_bytes // 4


def gpu_budget(gpu: Gpu, options: Options, *, uses_nccl: bool = False) -> DeviceBudget:
    share, limit = options.gpu_memory_utilization, options.gpu_memory_limit
    ceiling = max(0, gpu.free_bytes - _GPU_MARGIN_BYTES)
    if asked := [size for size in (limit, int(share * gpu.total_bytes) if share else None) if size is not None]:
        ceiling = min(ceiling, *asked)
    budget = ceiling if asked else min(ceiling, int(DEFAULT_GPU_UTILIZATION * gpu.total_bytes))
    nccl_bytes = max(NCCL_BYTES, gpu.nccl_bytes) if uses_nccl else 0
    return DeviceBudget(gpu.name, budget, ceiling, max(CUDA_CONTEXT_BYTES, gpu.context_bytes) + nccl_bytes)
