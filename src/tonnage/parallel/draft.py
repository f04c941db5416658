"""Starts the draft model, as a second runner in the first rank's process."""

from collections.abc import Callable

from tonnage.core.options import Options
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.planner.plan import Plan
from tonnage.runner.runner import Runner, open_weights
from tonnage.selftest.startup import Outcome, check_rank
from tonnage.spec.model import ModelSpec


def check_draft(spec: ModelSpec, plan: Plan, gpu: int) -> Outcome:
    """The self-test of its kernels, whose shapes are not those of the served model."""
    if spec.draft and plan.draft:
        return check_rank(spec.draft.spec, plan.draft, rank=0, gpu=gpu)
    return Outcome("off", [], [], [])


def load_draft(
    spec: ModelSpec, plan: Plan, options: Options, advance: Callable[[int], None], choice: KernelChoice | None
) -> Runner | None:
    """`spec` and `plan` are the served model's. None if it has no draft model."""
    if not (spec.draft and plan.draft):
        return None
    source = open_weights(spec.draft.files, spec.draft.spec, options)
    return Runner(source, spec.draft.spec, plan.draft.stages[0], options, advance, choice=choice)
