"""The doctor's result types, and their text and JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

from tonnage.core.terminal import command_lines, shell_word, wrapped

_ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang", "tgi": "TGI", "ollama": "Ollama", "llama.cpp": "llama.cpp"}


class Loss(IntEnum):
    """What a fix costs. Fixes are listed in this order."""

    NOTHING = 0
    CONCURRENCY = 1
    SPEED = 2
    EXACTNESS = 3
    CONTEXT = 4
    HARDWARE = 5


@dataclass(frozen=True)
class Fix:
    """One change that would avoid a failure: flags, environment variables or a command, and what it costs."""

    loss: Loss
    flags: list[str]  # none, if the effect says what to do
    effect: str
    engine: str = "vllm"
    environment: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = ()  # quoted for a shell
    doubtful: bool = False  # the log lacks the figures that would show whether it is enough

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"loss": self.loss.name.lower(), "command": " ".join(self.command) or None}


@dataclass(frozen=True)
class Finding:
    """One failure: its cause, its figures and its fixes."""

    kind: str
    title: str
    figures: dict[str, float]
    cause: str
    budget: dict[str, float]  # where the GPU's memory went, in GiB
    fixes: list[Fix]


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's whole answer for one log."""

    engine: str | None
    version: str | None
    model: str | None
    findings: list[Finding]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        findings = [asdict(each) | {"fixes": [fix.to_json() for fix in each.fixes]} for each in self.findings]
        return {"schema": 1, **asdict(self), "findings": findings}

    def to_text(self) -> str:
        engine = " ".join(filter(None, (_ENGINE_NAMES.get(self.engine or ""), self.version)))
        sections = [wrapped(", ".join(filter(None, (engine, self.model))), rest="  ")]
        for finding in self.findings:
            sections += _sections(finding)
        sections += map(wrapped, self.notes)
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _sections(finding: Finding) -> list[list[str]]:
    budget = [f"  {label:<44}{gib:>8.2f} GiB" for label, gib in finding.budget.items()]
    theirs: dict[str, list[str]] = {}
    ours: list[str] = []
    for number, fix in enumerate((fix for fix in finding.fixes if fix.engine != "tonnage"), 1):
        words = [*(f"{name}={value}" for name, value in fix.environment.items()), *map(shell_word, fix.flags)]
        lines = theirs.setdefault(_heading(fix), [])
        effect = (
            f"{fix.effect} It may take more." if fix.doubtful and fix.loss == Loss.HARDWARE and words else fix.effect
        )
        if words:
            lines += [f"  {number}. {' '.join(words)}", *wrapped(effect, " " * 5)]
        else:
            lines += wrapped(effect, f"  {number}. ")
    for fix in (fix for fix in finding.fixes if fix.engine == "tonnage"):
        ours += [*command_lines(fix.command), *wrapped(fix.effect, " " * 5)]
    return [
        [f"Cause: {finding.title}", *wrapped(finding.cause, "  ")],
        ["Where the memory went, on each GPU:", *budget] if budget else [],
        *([heading, *lines] for heading, lines in theirs.items()),
        ["With Tonnage:", *ours] if ours else [],
    ]


def _heading(fix: Fix) -> str:
    if fix.loss == Loss.HARDWARE:
        return "With more hardware:"
    return "May help, but the log lacks the figures to tell:" if fix.doubtful else "Fixes, least loss first:"
