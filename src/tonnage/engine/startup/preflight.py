"""The first step of start-up: from flags to a plan. It reads only the model's config, and imports nothing heavy."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tonnage.config.engine_args import EngineArgs
from tonnage.core.errors import DoesNotFitError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.core.packages import require_extra
from tonnage.engine.startup.draft_model import with_draft_model
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import Gpu, Hardware, detect_hardware
from tonnage.planner.ladder import make_plan, without_unneeded_old_gpus
from tonnage.planner.plan import Plan
from tonnage.planner.precision import as_run_on, why_converted
from tonnage.planner.report import render_plan
from tonnage.spec.model import ModelSpec

logger = logging.getLogger("tonnage")


class Preflight(NamedTuple):
    """The spec as it will run, its plan, and the GPUs that were found."""

    spec: ModelSpec
    plan: Plan
    gpus: tuple[Gpu, ...]


def open_model(args: EngineArgs) -> tuple[ModelFiles, Options]:
    options = args.to_options()
    return args.open_model(), options


def tokenizer_files(args: EngineArgs, files: ModelFiles) -> ModelFiles:
    """Where the tokenizer comes from."""
    if args.uses_model_tokenizer:
        return files
    return args.open_files(args.tokenizer, args.tokenizer_revision)


def require_fit(plan: Plan, files: ModelFiles) -> None:
    if not plan.fits:
        raise DoesNotFitError(render_plan(plan, files.name))


def preflight(files: ModelFiles, options: Options) -> Preflight:
    stored = with_draft_model(load_spec(files, options), files, options)
    hardware = without_unneeded_old_gpus(stored, hardware_here(options), options)
    spec = as_run_on(stored, hardware.gpus, options)
    plan = make_plan(spec, hardware, options)
    for note in deviations(stored.dtype, plan, options):
        logger.warning("%s", note)
    return Preflight(spec, plan, hardware.gpus)


def deviations(dtype: FloatType, plan: Plan, options: Options) -> Iterator[str]:
    """Where the server runs otherwise than the model's config, with its `dtype`, asks; or than vLLM would."""
    if plan.model.dtype != dtype:
        yield why_converted(dtype, plan.model.dtype)
    elif dtype == "fp32" and not (plan.on_cpu or options.dtype):
        yield (
            "This fp32 model runs in fp32, where vLLM casts it to 16 bits. A 16-bit --dtype takes half the memory and "
            "is faster, with slightly different results."
        )


def plan_here(spec: ModelSpec, options: Options, gpus: tuple[Gpu, ...] | None = None) -> Plan:
    """For this machine or its cluster, counting what this process holds now; with `gpus` as they were before it."""
    return make_plan(spec, hardware_here(options, gpus), options)


def hardware_here(options: Options, gpus: tuple[Gpu, ...] | None = None) -> Hardware:
    if options.on_ray:
        require_extra("ray", "--distributed-executor-backend ray")
        from tonnage.parallel.ray_cluster import cluster_hardware  # imports Ray

        cluster = cluster_hardware(options)
        return replace(cluster, gpus=gpus or cluster.gpus)
    return detect_hardware(options, gpus=gpus)
