"""`tonnage selftest`: checks the kernels, measures memory and speed, and prints a report to attach to a bug."""

import argparse
import json
import math
import sys
from collections.abc import Sequence

from tonnage.cli.parser import FlagParser
from tonnage.cli.selftest import samples
from tonnage.cli.selftest.engine_run import Decode, Workload
from tonnage.cli.selftest.kernels import CPU_PART, check_cpu_builds, check_samples
from tonnage.cli.selftest.report import SCHEMA, Report
from tonnage.core.errors import TonnageError
from tonnage.core.options import Options
from tonnage.core.sizes import MIB
from tonnage.kernels.choose import require_backend
from tonnage.planner.hardware.detect import Gpu, detect_gpus
from tonnage.planner.hardware.nvidia import NoGpuError, visible_cards
from tonnage.selftest.child import Task
from tonnage.selftest.startup import check_settings

MEASURE_ENGINE = "tonnage.cli.selftest.engine_run:measure_engine"
MEASURE_RATES = "tonnage.cli.selftest.device_rates:measure_rates"

_DECODES = (Decode("decode of 1", 1, 128), Decode("decode of 16", 16, 32))
_ENGINE_SECONDS = 900


def run(words: Sequence[str]) -> int:
    parser = FlagParser("selftest", "Check the kernels on this machine, and measure memory and speed, with no model.")
    parser.usage = "%(prog)s [flags]"
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), help="`cpu` leaves the GPU out (auto)")
    parser.add_argument("--json", action=argparse.BooleanOptionalAction, help="print the report as JSON")
    flags = vars(parser.parse_flags(words))
    check_settings()
    options = Options(device=flags.get("device", "auto"))
    gpus = detect_gpus(options)
    if gpus:
        require_backend("cuda", options)
    report = Report(sys.stderr if flags.get("json") else sys.stdout)
    report.add_machine(gpus)
    if not gpus and options.device == "auto":
        _say_why_no_gpu(report)
    try:
        check_cpu_builds(report)
    except TonnageError as error:  # a GPU needs none
        report.add(CPU_PART, "none", **{"result" if gpus else "problem": str(error)})
    if gpus:
        _test_gpu(report, gpus[0])
    else:
        load = Workload(_DECODES, [256], steps=8, repeats=1)
        report.run(samples.ON_CPU.name, Task(MEASURE_ENGINE, (samples.ON_CPU, None, load)), _ENGINE_SECONDS)

    if flags.get("json"):
        print(json.dumps({"schema": SCHEMA, "passed": not report.problems, "results": report.results}))
    else:
        print(f"\nProblems: {len(report.problems)}. Please report them." if report.problems else "\nAll passed.")
    return int(bool(report.problems))


def _say_why_no_gpu(report: Report) -> None:
    try:
        visible_cards()
    except NoGpuError as reason:
        report.add("Machine", "GPU", **{"problem" if reason.fault else "result": f"none is used, as {reason}"})


def _test_gpu(report: Report, gpu: Gpu) -> None:
    report.run("The GPU's limits", Task(MEASURE_RATES, (256 * MIB, 4096)), 300)
    check_samples(report, samples.SAMPLES, gpu, math.inf)
    for sample in (samples.LLAMA, samples.LLAMA_INT4):
        task = Task(MEASURE_ENGINE, (sample.with_config(num_hidden_layers=4), gpu, Workload(_DECODES, [8192])))
        report.run(f"4 layers of {sample.name}", task, _ENGINE_SECONDS)
