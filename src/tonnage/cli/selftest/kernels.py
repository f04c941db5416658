"""The self-test of every sample's GPU kernels, several at a time, and that of the CPU builds."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tonnage.cli.selftest.report import Report
from tonnage.cli.selftest.samples import Sample
from tonnage.core.errors import TonnageError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB
from tonnage.kernels.cpu.builds import runnable_builds
from tonnage.planner.hardware.detect import Gpu, detect_hardware
from tonnage.selftest.cache import verdict_path, write_verdict
from tonnage.selftest.cases import cases_for
from tonnage.selftest.child import Task
from tonnage.selftest.startup import limit_seconds
from tonnage.selftest.verdict import Verdict, attempt_apart, examine

GPU_PART, CPU_PART = "GPU kernels against fp32", "CPU kernels"
_SAMPLE_BYTES = 4 * GIB  # that one takes at most, of the GPU and of the host
_SAMPLE_THREADS = 2


def check_cpu_builds(report: Report) -> None:
    """Each in a process of its own, as one may use an instruction that the processor lacks."""
    for build in runnable_builds():
        report.run(CPU_PART, Task(f"{__name__}:check_cpu_build", [build]), 60)


def check_cpu_build(send: Callable[..., None], build: str) -> None:
    from tonnage.kernels.cpu.check import wrong_kernels

    wrong = ", ".join(wrong_kernels(build))
    send(name=f"{build} build", **({"problem": f"wrong results in {wrong}"} if wrong else {"result": "passed"}))


def check_samples(report: Report, samples: Sequence[Sample], gpu: Gpu, total_seconds: float) -> dict[str, Verdict]:
    """By name. No cached verdict is read, and new ones are kept. Compiling takes most of the time, so cores count."""
    host, deadline = detect_hardware(Options(), gpus=()), time.monotonic() + min(total_seconds, report.seconds_left)
    room = min(host.threads, gpu.free_bytes // _SAMPLE_BYTES, host.available_bytes // _SAMPLE_BYTES)
    verdicts: dict[str, Verdict] = {}

    def check(sample: Sample) -> None:
        started = time.monotonic()
        try:
            _, spec, plan, _ = sample.prepare(gpu)
        except TonnageError as error:
            report.add(GPU_PART, sample.name, result=f"skipped: {str(error).splitlines()[-1]}")
            return
        stage = replace(plan.stages[0], threads=min(host.threads, _SAMPLE_THREADS))
        cases = cases_for(spec, stage, plan.max_model_len)
        attempt = functools.partial(attempt_apart, gpu=0, limit_seconds=limit_seconds(), deadline=deadline)
        verdict = verdicts[sample.name] = examine(cases, frozenset(), attempt, limit_seconds())
        if verdict.lasting:
            write_verdict(verdict_path(plan.devices[0], cases, frozenset()), verdict)
        report.add(GPU_PART, sample.name, **_outcome(verdict), seconds=time.monotonic() - started)

    pool = ThreadPoolExecutor(max(1, room))
    try:
        list(pool.map(check, samples))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait; the children end with this process
    return verdicts


def _outcome(verdict: Verdict) -> dict[str, object]:
    problems = [f"{name} for {operation} is replaced: {why}" for (operation, name), why in verdict.rejected.items()]
    problems += [f"it cannot run: {verdict.refusal}"] if verdict.refusal else []
    problems += [f"it is not checked: {verdict.unchecked}"] if verdict.unchecked else []
    outcome = {"problem": "; ".join(problems), "log": verdict.log} if problems else {"result": "passed"}
    return {**outcome, "candidates": [f"{operation}:{name}" for operation, name in sorted(verdict.passed)]}
