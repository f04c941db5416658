"""From flags to a plan. It reads the model's config and nothing else, and imports nothing heavy."""

import logging
from typing import NamedTuple

from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.engine.args import EngineArgs
from tonnage.models.registry import load_spec
from tonnage.models.spec import ModelSpec
from tonnage.planner.hardware import Gpu, Hardware, detect_hardware
from tonnage.planner.ladder import as_run_on, make_plan
from tonnage.planner.plan import Plan

logger = logging.getLogger("tonnage")


class Preflight(NamedTuple):
    files: ModelFiles
    spec: ModelSpec
    plan: Plan
    options: Options
    gpus: tuple[Gpu, ...]


def open_model(args: EngineArgs) -> tuple[ModelFiles, Options]:
    options = args.to_options()
    files = args.open_files(args.model, args.revision)
    return files, options


def preflight(files: ModelFiles, options: Options) -> Preflight:
    stored, hardware = load_spec(files, options), _hardware(options)
    if (spec := as_run_on(stored, hardware.gpus, options)).dtype != stored.dtype:
        logger.warning("This GPU has no bf16 arithmetic, so the model runs in fp16")
    return Preflight(files, spec, make_plan(spec, hardware, options), options, hardware.gpus)


def plan_here(spec: ModelSpec, options: Options, gpus: tuple[Gpu, ...] | None = None) -> Plan:
    """For this machine or its cluster, counting what this process holds now; with `gpus` as they were before it."""
    return make_plan(spec, _hardware(options, gpus), options)


def _hardware(options: Options, gpus: tuple[Gpu, ...] | None = None) -> Hardware:
    if options.on_ray:
        from tonnage.parallel.cluster import cluster_hardware  # imports Ray

        return cluster_hardware(options)
    return detect_hardware(options, gpus=gpus)
