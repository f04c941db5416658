"""From flags to a plan. It reads the model's config and nothing else, and imports nothing heavy."""

from typing import NamedTuple

from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.engine.args import EngineArgs
from tonnage.models.registry import load_spec
from tonnage.models.spec import ModelSpec
from tonnage.planner.hardware import detect_hardware
from tonnage.planner.ladder import make_plan
from tonnage.planner.plan import Plan


class Preflight(NamedTuple):
    files: ModelFiles
    spec: ModelSpec
    plan: Plan
    options: Options


def preflight(args: EngineArgs) -> Preflight:
    options = args.to_options()
    files = ModelFiles.open(args.model, revision=args.revision, download_dir=args.download_dir, token=args.hf_token)
    spec = load_spec(files, options)
    return Preflight(files, spec, plan_here(spec, options), options)


def plan_here(spec: ModelSpec, options: Options) -> Plan:
    """For this machine or its cluster, counting what this process holds now."""
    if options.on_ray:
        from tonnage.parallel.cluster import cluster_hardware  # imports Ray

        return make_plan(spec, cluster_hardware(options), options)
    return make_plan(spec, detect_hardware(options), options)
