"""From flags to a plan. It reads config.json and nothing else, and imports nothing heavy."""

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
    return Preflight(files, spec, make_plan(spec, detect_hardware(options), options), options)
