"""How ranks agree on their GPU kernels: a candidate that fails its self-test on one rank is used on none.

Each rank reports its verdict. The engine answers with all that were rejected, and a rank that has used one of those
tests again without it, since its fallback must pass too. That goes on until no rank rejects another.
"""

from collections.abc import Callable
from typing import Any

from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.selftest.startup import Outcome, log_outcomes
from tonnage.selftest.watch import Name


def agree_as_rank(test: Callable[[frozenset[Name]], Outcome], ask: Callable[[Outcome], Any]) -> KernelChoice | None:
    """`test` runs the self-test without some candidates. `ask` sends its outcome, and waits for the engine's answer."""
    outcome = test(frozenset())
    while (rejected := ask(outcome)) is not None:
        withheld = frozenset((operation, name) for operation, name in rejected)
        if withheld.intersection(outcome.passed):
            outcome = test(withheld)
    return outcome.choice


def agree_as_engine(receive_all: Callable[[], list[Any]], answer_all: Callable[[list[Name] | None], None]) -> None:
    """Returns when the ranks may load their weights."""
    rejected: set[Name] = set()
    warnings: list[str] = []
    while True:
        outcomes = list(map(Outcome.from_lists, receive_all()))
        rejected.update(name for outcome in outcomes for name in outcome.rejected)
        warnings += [warning for outcome in outcomes for warning in outcome.warnings]
        if not any(rejected.intersection(outcome.passed) for outcome in outcomes):
            break
        answer_all(sorted(rejected))
    answer_all(None)
    log_outcomes([outcome._replace(warnings=warnings) for outcome in outcomes])
