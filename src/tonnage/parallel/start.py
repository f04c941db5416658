"""Starts the plan's ranks, and waits until they have loaded their weights."""

import logging
import time

from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import format_bytes
from tonnage.models.spec import ModelSpec
from tonnage.planner.plan import Plan
from tonnage.runner.progress import loading_progress
from tonnage.runner.runner import Runner, open_weights

logger = logging.getLogger("tonnage")


def start_ranks(files: ModelFiles, spec: ModelSpec, plan: Plan, options: Options) -> Runner:
    source, started = open_weights(files, spec, options), time.monotonic()
    total_bytes = plan.parallel.tensor * sum(stage.buffers["weights"] + stage.streamed_bytes for stage in plan.stages)
    with loading_progress(total_bytes) as advance:
        ranks = Runner(source, spec, plan.stages[0], options, advance)
    logger.info("Kernels: %s", ranks.kernels)
    logger.info("Loaded %s of weights in %.1f s", format_bytes(total_bytes), time.monotonic() - started)
    return ranks
