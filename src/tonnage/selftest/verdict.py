"""From the child's failures to a verdict: which candidates to use, and whether the model may run at all."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.selftest.cases import Case
from tonnage.selftest.child import Ending, Task, run_apart
from tonnage.selftest.watch import Name

# A failure with these words tells of the GPU's other users, or of the host, and not of a kernel.
_NO_ROOM = (
    "out of memory", "outofmemory", "memoryerror", "doesnotfit", "alloc_failed", "cannot allocate",
    "busy or unavailable", "no space left", "quota exceeded",
)  # fmt: skip


class Failure(NamedTuple):
    """Why a case did not pass."""

    where: str
    message: str
    suspects: list[Name]
    conclusive: bool  # it is a kernel's fault
    hung: bool = False
    log: str = ""

    def __str__(self) -> str:
        return f"{self.where} {self.message}"


class Attempt(NamedTuple):
    """One run of the child: the candidates that each case used, for those that passed, and the next one's failure."""

    granted: list[list[Name]]
    failure: Failure | None


Attempter = Callable[[Sequence[Case], frozenset[Name]], Attempt]


@dataclass
class Verdict:
    """What the self-test found. Only candidates that ran and passed are used."""

    passed: set[Name] = field(default_factory=set)
    rejected: dict[Name, str] = field(default_factory=dict)  # with the reason
    refusal: str | None = None  # a failure of a kernel that has no fallback
    unchecked: str | None = None  # why a case could not be run, even with the fallbacks; then no candidate is used
    lasting: bool = True  # another run would find the same
    hung: bool = False
    log: str = ""  # the child's last output, when it failed


def attempt_apart(
    cases: Sequence[Case],
    banned: frozenset[Name],
    *,
    gpu: int,
    limit_seconds: float,
    deadline: float = math.inf,
    function: str = "tonnage.selftest.checks:run_cases",
) -> Attempt:
    granted: list[list[Name]] = []
    latest: dict[str, Any] = {}

    def receive(report: dict[str, Any]) -> None:
        latest.clear()
        if "granted" in report:
            granted.append([(operation, name) for operation, name in report["granted"]])
        else:
            latest.update(report)

    task = Task(function, (cases, banned, gpu), {"OMP_NUM_THREADS": str(cases[0].plan.threads)})
    ending = run_apart(task, receive, deadline - time.monotonic(), silent_seconds=limit_seconds)
    if ending is None or len(granted) == len(cases):
        return Attempt(granted, None)
    return Attempt(granted, _failure(cases[len(granted)], latest, ending))


def _failure(case: Case, latest: dict[str, Any], ending: Ending) -> Failure:
    testing, message = latest.get("testing"), ending.message
    if ending.kind == "raised" and ending.error_type != "WrongResultError":
        message = f"failed ({ending.error_type}: {message})"
    lacks_room = ending.kind in ("killed", "late") or any(words in message.lower() for words in _NO_ROOM)
    suspects = [(operation, name) for operation, name in latest.get("suspects", ())]
    where = f"in {case.name}, {testing or 'the self-test itself'}"
    return Failure(where, message, suspects, bool(testing) and not lacks_room, ending.kind == "hung", ending.log)


def examine(cases: Sequence[Case], withheld: frozenset[Name], attempt: Attempter, limit_seconds: float) -> Verdict:
    """Runs the cases, without one candidate after another, until all pass or a fallback fails."""
    verdict, granted = Verdict(), dict[int, list[Name]]()
    while pending := [index for index in range(len(cases)) if index not in granted]:
        banned, started = withheld.union(verdict.rejected), time.monotonic()
        passed, failure = attempt([cases[index] for index in pending], banned)
        granted.update(zip(pending, passed, strict=False))
        if failure is None:
            # A hang is believed only if the fallbacks then ran so fast that the GPU cannot have been busy.
            if verdict.hung and time.monotonic() - started > limit_seconds / 2:
                verdict.lasting = False
            continue
        failed, verdict.log = pending[len(passed)], failure.log
        verdict.lasting &= failure.conclusive
        verdict.hung |= failure.hung
        if failure.conclusive and not failure.suspects:
            verdict.refusal, verdict.lasting = str(failure), False
            return verdict
        culprits = _culprits(cases[failed], banned, failure, attempt) if failure.conclusive else failure.suspects
        if not culprits:
            verdict.unchecked, verdict.lasting = str(failure), False
            return verdict
        verdict.rejected |= dict.fromkeys(culprits, str(failure))
        granted = {index: names for index, names in granted.items() if verdict.rejected.keys().isdisjoint(names)}
    verdict.passed = {name for names in granted.values() for name in names}
    return verdict


def _culprits(case: Case, banned: frozenset[Name], failure: Failure, attempt: Attempter) -> list[Name]:
    """The one suspect without which the failure goes away, or else all of them."""
    for suspect in failure.suspects if len(failure.suspects) > 1 else ():
        other = attempt([case], banned | {suspect}).failure
        if other is None or (other.conclusive and other.where != failure.where):
            return [suspect]
    return failure.suspects
