"""Starts the plan's ranks, and waits until they have loaded their weights."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import format_bytes
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.parallel.draft import check_draft, load_draft
from tonnage.planner.plan import Plan
from tonnage.runner.progress import loading_progress
from tonnage.runner.runner import Runner, open_weights
from tonnage.selftest.startup import announce, check_rank, log_outcomes
from tonnage.spec.model import ModelSpec

if TYPE_CHECKING:
    from tonnage.parallel.executor import DistributedExecutor
    from tonnage.parallel.worker import WorkerSetup
    from tonnage.parallel.worker_monitor import WorkerHandle

logger = logging.getLogger("tonnage")


def start_ranks(files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> "Runner | DistributedExecutor":
    """Opening the weights checks them all, so a fault there is found before any rank starts."""
    source, is_here = open_weights(files, spec, options), plan.parallel.ranks == 1 and not options.on_ray
    announce(plan)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(source.close)
        if spec.draft:
            open_weights(spec.draft.files, spec.draft.spec, options).close()
        choice, draft_choice = _checked_choices(spec, plan) if is_here else (None, None)
        started = time.monotonic()
        shard_bytes = sum(stage.buffers["weights"] + stage.streamed_bytes for stage in plan.stages)
        total_bytes = plan.parallel.tensor * shard_bytes + plan.spill.expert_bytes
        total_bytes += plan.draft.stages[0].buffers["weights"] if plan.draft else 0
        with loading_progress(total_bytes) as advance:
            ranks: Runner | DistributedExecutor
            if is_here:
                draft = load_draft(spec, plan, options, advance, draft_choice)
                ranks = Runner(source, spec, plan.stages[0], options, advance, choice=choice, draft=draft)
            else:
                source.close()
                ranks = _start_executor(files, spec, plan, options, advance)
        on_failure.pop_all()
    logger.info("Kernels: %s", ranks.kernels)
    logger.info("Loaded %s of weights in %.1f s", format_bytes(total_bytes), time.monotonic() - started)
    return ranks


def _checked_choices(spec: ModelSpec, plan: Plan) -> tuple[KernelChoice | None, KernelChoice | None]:
    """The self-tests of a model that runs in this process, and of its draft model."""
    outcome, draft_outcome = check_rank(spec, plan, rank=0, gpu=0), check_draft(spec, plan, gpu=0)
    log_outcomes([outcome._replace(warnings=outcome.warnings + draft_outcome.warnings)])
    return outcome.choice, draft_outcome.choice


def _start_executor(
    files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options, advance: Callable[[int], None]
) -> "DistributedExecutor":
    """Its imports are late: one rank needs neither msgpack nor Ray."""
    from tonnage.parallel.executor import DistributedExecutor
    from tonnage.parallel.worker import WorkerSetup
    from tonnage.parallel.worker_monitor import rank_timeout_seconds

    timeout_seconds = rank_timeout_seconds()  # a bad value is refused before any rank starts
    workers = start_workers(WorkerSetup(files, spec, plan, options))
    return DistributedExecutor(workers, plan.parallel, timeout_seconds, advance)


def start_workers(setup: "WorkerSetup") -> "list[WorkerHandle]":
    if setup.options.on_ray:
        from tonnage.parallel.ray_actors import start_actors

        return start_actors(setup)
    from tonnage.parallel.multiproc import start_children

    return start_children(setup)
