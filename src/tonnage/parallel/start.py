"""Starts the plan's ranks, and waits until they have loaded their weights."""

import logging
import time

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import format_bytes
from tonnage.parallel.executor import DistributedExecutor
from tonnage.parallel.multiproc import start_children
from tonnage.parallel.worker import WorkerSetup
from tonnage.parallel.worker_monitor import WorkerHandle, rank_timeout_seconds
from tonnage.planner.plan import Plan
from tonnage.runner.progress import loading_progress
from tonnage.runner.runner import Runner, open_weights
from tonnage.spec.model import ModelSpec

logger = logging.getLogger("tonnage")


def start_ranks(files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> Runner | DistributedExecutor:
    """Opening the weights checks them all, so a fault there is found before any rank starts."""
    source, started = open_weights(files, spec, options), time.monotonic()
    total_bytes = plan.parallel.tensor * sum(stage.buffers["weights"] + stage.streamed_bytes for stage in plan.stages)
    with loading_progress(total_bytes) as advance:
        ranks: Runner | DistributedExecutor
        if plan.parallel.ranks == 1 and not options.on_ray:
            ranks = Runner(source, spec, plan.stages[0], options, advance)
        else:
            source.close()
            timeout_seconds = rank_timeout_seconds()  # a bad value is refused before any rank starts
            ranks = DistributedExecutor(
                _start_workers(WorkerSetup(files, spec, plan, options)), plan.parallel, timeout_seconds, advance
            )
    logger.info("Kernels: %s", ranks.kernels)
    logger.info("Loaded %s of weights in %.1f s", format_bytes(total_bytes), time.monotonic() - started)
    return ranks


def _start_workers(setup: WorkerSetup) -> list[WorkerHandle]:
    if not setup.options.on_ray:
        return start_children(setup)
    from tonnage.parallel.ray_actors import start_actors  # imports Ray

    return start_actors(setup)
