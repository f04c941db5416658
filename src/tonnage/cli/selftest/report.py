"""A report of checks and measurements, written as they come. Each part runs in a child process with a time limit."""

import json
import math
import platform
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from tonnage.core.terminal import printable
from tonnage.core.version import VERSION
from tonnage.planner.hardware.detect import Gpu
from tonnage.selftest.cache import driver_version, installed_versions
from tonnage.selftest.child import Task, run_apart

SCHEMA = 1
_UNITS = {"mib": "MiB", "ms": "ms", "us": "us", "seconds": "s"}
_UNITS |= {"gb_per_s": "GB/s", "tflop_per_s": "TFLOP/s", "tokens_per_s": "tokens/s"}


class Report:
    """Results, each with its part, its name, its figures, and perhaps a `problem`. Any thread may add one."""

    def __init__(self, text: TextIO, lines: TextIO | None = None, total_seconds: float = math.inf) -> None:
        """Each result goes to `text` for people, and to `lines` as JSON. No part runs past `total_seconds`."""
        self.results: list[dict[str, Any]] = []
        self._text, self._lines, self._lock = text, lines, threading.Lock()
        self._deadline = time.monotonic() + total_seconds

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def problems(self) -> list[dict[str, Any]]:
        return [result for result in self.results if "problem" in result]

    def add(self, part: str, name: str, **figures: object) -> None:
        with self._lock:
            if not self.results or self.results[-1]["part"] != part:
                print(f"\n{part}", file=self._text)
            self.results.append({"part": part, "name": name, **figures})
            print(f"  {name}: {_in_words(figures)}", file=self._text, flush=True)
            if self._lines:
                print(json.dumps({"schema": SCHEMA, **self.results[-1]}), file=self._lines, flush=True)

    def run(self, part: str, task: Task, limit_seconds: float) -> None:
        if self.seconds_left < 1:
            self.add(part, "not run", problem="no time was left")
        elif ending := run_apart(task, lambda result: self.add(part, **result), min(limit_seconds, self.seconds_left)):
            cause = f"{ending.error_type}: {ending.message}" if ending.error_type else ending.message
            self.add(part, "stopped", problem=cause, log=ending.log)

    def figure(self, part: str, name: str, key: str) -> Any:
        """None if it was not measured."""
        return next((each.get(key) for each in self.results if (each["part"], each["name"]) == (part, name)), None)

    def add_machine(self, gpus: Sequence[Gpu]) -> None:
        self.add("Machine", "Tonnage", version=VERSION, python=platform.python_version(), system=platform.platform())
        for index, gpu in enumerate(gpus):
            memory = {"total_mib": gpu.total_bytes >> 20, "free_mib": gpu.free_bytes >> 20}
            self.add("Machine", f"GPU {index}", model=gpu.name, **memory, driver=driver_version())
        if gpus:
            self.add("Machine", "packages", versions=installed_versions())


def _in_words(figures: Mapping[str, object]) -> str:
    def shown(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return printable(" ".join(value) or "none" if isinstance(value, list) else str(value))

    def labelled(key: str, value: object) -> str:
        """A key ends in its unit, if it has one."""
        suffix = next((suffix for suffix in _UNITS if f"_{key}".endswith(f"_{suffix}")), "")
        label = "" if key == "result" else key.removesuffix(suffix).replace("_", " ").strip()
        return f"{label} {shown(value)} {_UNITS.get(suffix, '')}".strip()

    words = [labelled(key, value) for key, value in figures.items() if key not in ("problem", "log")]
    words += [f"PROBLEM: {shown(figures['problem'])}"] if "problem" in figures else []
    log = (f"\n    | {printable(line)}" for line in str(figures.get("log", "")).splitlines()[-12:])
    return ", ".join(words) + "".join(log)
