"""The self-test at a rank's start: from its cached or new verdict to the kernels that it uses."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.terminal import printable
from tonnage.kernels.cuda.choice import KernelChoice, allowed_kernels
from tonnage.planner.plan import Plan
from tonnage.selftest.cache import cache_folder, read_verdict, verdict_path, write_verdict
from tonnage.selftest.cases import cases_for
from tonnage.selftest.verdict import Verdict, attempt_apart, examine
from tonnage.selftest.watch import Name
from tonnage.spec.model import ModelSpec

logger = logging.getLogger("tonnage")

_DEFAULT_LIMIT_SECONDS = 240  # for one call, which may first have to compile several kernels

Source = Literal["off", "cached", "new", "unfinished"]


class Outcome(NamedTuple):
    """A rank's verdict, as plain data that can travel to the engine."""

    source: Source
    passed: list[Name]
    rejected: list[Name]
    warnings: list[str]

    @classmethod
    def from_lists(cls, fields: list[Any]) -> "Outcome":
        source, passed, rejected, warnings = fields
        return cls(source, [(a, b) for a, b in passed], [(a, b) for a, b in rejected], warnings)

    @property
    def choice(self) -> KernelChoice | None:
        """None leaves every offered candidate on."""
        return None if self.source == "off" else KernelChoice(frozenset(self.passed))


def is_on() -> bool:
    """Triton's interpreter is tested only on request, as that takes minutes."""
    value = os.environ.get("TONNAGE_SELFTEST") or ("0" if os.environ.get("TRITON_INTERPRET") == "1" else "1")
    if value not in ("0", "1"):
        raise InputError(f"TONNAGE_SELFTEST={printable(value)}: give 0 to skip the self-test, or 1")
    return value == "1"


def limit_seconds() -> int:
    asked = os.environ.get("TONNAGE_SELFTEST_TIMEOUT", "").strip() or str(_DEFAULT_LIMIT_SECONDS)
    if not (asked.isdecimal() and len(asked) < 10 and int(asked) >= 1):
        raise InputError(f"TONNAGE_SELFTEST_TIMEOUT={printable(asked)}: give a whole number of seconds, at least 1")
    return int(asked)


def settings_here() -> dict[str, str]:
    """This process's variables for the kernels and their test. Ray's actors do not inherit them."""
    names = ("TONNAGE_KERNELS", "TONNAGE_SELFTEST", "TONNAGE_SELFTEST_TIMEOUT")
    return {name: os.environ.get(name, "") for name in names}


def check_settings() -> None:
    """Refuses a bad variable, before a download."""
    is_on()
    limit_seconds()
    allowed_kernels()


def announce(plan: Plan) -> None:
    """In the engine's process, as the ranks' own have no log."""
    if plan.on_cpu:
        return
    if is_on():
        logger.info("Checking the model's kernels on the GPU. A first start compiles them too, which may take minutes")
    elif os.environ.get("TRITON_INTERPRET") != "1":
        logger.warning("TONNAGE_SELFTEST=0: the GPU kernels are used without a check on this card")


def check_rank(spec: ModelSpec, plan: Plan, rank: int, gpu: int, withheld: frozenset[Name] = frozenset()) -> Outcome:
    """Raises if the model cannot run. `gpu` counts among the visible ones, and `withheld` failed on other ranks."""
    if plan.on_cpu or not is_on():
        return Outcome("off", [], [], [])
    tensor, device = plan.parallel.tensor, plan.devices[rank]
    cases = cases_for(spec, plan.stages[rank // tensor], plan.max_model_len, rank % tensor, tensor)
    path = verdict_path(device, cases, withheld)
    if verdict := read_verdict(path):
        return _outcome("cached", verdict)
    attempt = functools.partial(attempt_apart, gpu=gpu, limit_seconds=limit_seconds())
    verdict = examine(cases, withheld, attempt, limit_seconds())
    if verdict.refusal:
        advice = "If the machine is only slow, raise TONNAGE_SELFTEST_TIMEOUT. " if verdict.hung else ""
        raise TonnageError(
            f"this model cannot run on the {device.name}, as a kernel that has no fallback failed its self-test: "
            f"{printable(verdict.refusal)}. {advice}Please report it with the output of `tonnage selftest`; meanwhile "
            "try another --dtype or --kv-cache-dtype, or --device cpu"
        )
    if verdict.lasting:
        write_verdict(path, verdict)
    return _outcome("unfinished" if verdict.unchecked else "new", verdict)


def log_outcomes(outcomes: Sequence[Outcome]) -> None:
    """Of all ranks."""
    for warning in dict.fromkeys(warning for outcome in outcomes for warning in outcome.warnings):
        logger.warning("%s", warning)
    sources = {outcome.source for outcome in outcomes}
    if sources <= {"new", "cached"}:
        passed = sorted({name for outcome in outcomes for name in outcome.passed})
        uses = "".join(f"{name} for {operation}, " for operation, name in passed) + "the fallback kernels for "
        when = "" if "new" in sources else f" at an earlier start (see {cache_folder()})"
        logger.info("Self-test passed%s: %s%s", when, uses, "the rest" if passed else "everything")


def _outcome(source: Source, verdict: Verdict) -> Outcome:
    warnings = [
        f"The {name} kernel for {operation} is replaced by its fallback, which is slower: {printable(why)}"
        for (operation, name), why in sorted(verdict.rejected.items())
    ]
    if verdict.unchecked:
        warnings.append(
            "The self-test could not finish, so only the fallback kernels are used, and they are not checked on this "
            f"GPU: {printable(verdict.unchecked)}"
        )
    return Outcome(source, sorted(verdict.passed), sorted(verdict.rejected), warnings)
