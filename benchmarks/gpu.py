"""One GPU run of ten minutes: the card's limits, the self-test, memory against the plan, kernels, and the engine.

python -m benchmarks.gpu [--minutes 10] [--results build/bench-gpu.jsonl]

Each part has its own process and time limit, and each result is written as it comes. Weights are random.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tonnage.cli.selftest import samples
from tonnage.cli.selftest.command import MEASURE_ENGINE, MEASURE_RATES
from tonnage.cli.selftest.engine_run import REPEATING, TOP_K, Decode, Workload
from tonnage.cli.selftest.kernels import check_samples
from tonnage.cli.selftest.report import Report
from tonnage.cli.selftest.samples import Sample
from tonnage.core.errors import TonnageError
from tonnage.core.options import Options, Speculation
from tonnage.core.sizes import GIB
from tonnage.planner.hardware.detect import Gpu, detect_gpus
from tonnage.selftest.child import Task

LIMITS, TARGETS = "The GPU's limits", "Targets"
_OFFLOADED = samples.EXPERTS.variant(
    "GPTQ int4, experts in RAM", samples.GPTQ, offload_weight_bytes=1024 * GIB, offload_only_experts=True
)


@dataclass(frozen=True)
class Run:
    """The sizes of a run."""

    checked: Sequence[Sample] = samples.SAMPLES
    # In bf16, int4 and FP8. Their kernels are timed, and then they run whole.
    dense: Sequence[Sample] = (samples.LLAMA, samples.LLAMA_INT4, samples.LLAMA_FP8)
    others: Sequence[Sample] = (samples.HYBRID,)
    offloaded: Sample = _OFFLOADED
    layers: int = 32
    rates: tuple[int, int] = (GIB, 8192)  # the bytes of a copy, and the side of a GEMM
    flush_bytes: int = GIB // 4  # more than any L2 cache
    gemm_rows: Sequence[int] = (1, 16, 64, 256, 2048)
    contexts: Sequence[int] = (2048, 8192, 32768)
    long_prompt: int = 8192
    batches: Sequence[tuple[int, int]] = ((1, 128), (16, 1024), (64, 512))  # requests, and their prompts
    steps: int = 48
    repeats: int = 3
    checks_seconds: float = 240
    part_seconds: float = 120


def first_gpu() -> Gpu:
    """Where nvidia-ml-py is not installed, the GPU is taken to be empty."""
    if not find_spec("pynvml"):
        import torch

        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_properties(0)
            return Gpu(gpu.name, gpu.total_memory, gpu.total_memory, (gpu.major, gpu.minor))
    return detect_gpus(Options(device="cuda"))[0]


def run_all(report: Report, run: Run) -> None:
    """In order of value, as the time may run out."""
    gpu = first_gpu()
    report.add_machine([gpu])
    report.run(LIMITS, Task(MEASURE_RATES, run.rates), run.part_seconds)
    verdicts = check_samples(report, run.checked, gpu, run.checks_seconds)

    decodes = [Decode(f"decode of {requests}", requests, tokens) for requests, tokens in run.batches]
    _, short_prompt = run.batches[0]
    decodes += [Decode("long decode of 1", 1, run.long_prompt), Decode("top-k of 1", 1, short_prompt, TOP_K)]
    load = Workload(decodes, [run.long_prompt], run.steps, run.repeats)

    def engine(sample: Sample, load: Workload) -> None:
        task = Task(MEASURE_ENGINE, (sample.with_config(num_hidden_layers=run.layers), gpu, load))
        report.run(sample.name, task, run.part_seconds)

    bf16, *quantized = run.dense
    engine(bf16, load)
    for sample in (sample for sample in run.dense if sample.name in verdicts and not verdicts[sample.name].refusal):
        sizes = (run.gemm_rows, run.contexts if sample is bf16 else (), run.flush_bytes, run.repeats)
        task = Task("benchmarks.gpu_kernels:time_kernels", (sample, gpu, verdicts[sample.name].passed, *sizes))
        report.run(_kernels_of(sample), task, run.part_seconds)
    for sample in (*quantized, *run.others):
        engine(sample, load)
    drafts = [Decode("4 drafts of 1", 1, short_prompt, REPEATING)]
    engine(bf16.variant("drafts", speculation=Speculation(4, 3, 1)), Workload(drafts, [], run.steps))
    engine(run.offloaded, Workload(decodes[:2], [run.batches[-1][1]], run.steps, run.repeats))
    judge(report, run, gpu)


def judge(report: Report, run: Run, gpu: Gpu) -> None:
    """Each target is a little beyond what vLLM has published for Llama 8B on an H100."""
    bf16, int4, fp8 = (sample.name for sample in run.dense)

    def ratio(upper: str, lower: str, name: str) -> float | None:
        times = report.figure(upper, name, "ms"), report.figure(lower, name, "ms")
        return times[0] / times[1] if all(times) else None

    step_ms, read_rate = (report.figure(bf16, "decode of 1", key) for key in ("ms", "read_gb_per_s"))
    copy_rate = report.figure(LIMITS, "copy", "gb_per_s")
    above_copy = step_ms * (1 - read_rate / copy_rate) if step_ms and copy_rate else None
    attention = report.figure(_kernels_of(run.dense[0]), f"prefill attention at {run.long_prompt}", "tflop_per_s")
    targets = [
        ("bf16 step above the copy, in ms", above_copy, "at_most", 1.0),
        ("int4 step against bf16", ratio(int4, bf16, "decode of 1"), "at_most", 0.55),
        ("8-bit step against bf16", ratio(fp8, bf16, "decode of 1"), "at_most", 0.7),
    ]
    if gpu.capability is None or gpu.capability >= (8, 9):  # older cards do not multiply in FP8
        targets.append(
            ("FP8 prefill's speed against bf16", ratio(bf16, fp8, f"prefill of {run.long_prompt}"), "at_least", 1.4)
        )
    if gpu.capability is None or gpu.capability[0] == 9:
        targets.append(("prefill attention on Hopper, in TFLOP/s", attention, "at_least", 500.0))
    for name, measured, bound, target in targets:
        if measured is None:
            report.add(TARGETS, name, problem="not measured")
            continue
        is_met = measured <= target if bound == "at_most" else measured >= target
        report.add(TARGETS, name, measured=measured, **{bound: target}, **({} if is_met else {"problem": "missed"}))


def _kernels_of(sample: Sample) -> str:
    return f"Kernels of {sample.name}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=9.5, help="no part runs past this (9.5)")
    parser.add_argument("--results", type=Path, default=Path("build/bench-gpu.jsonl"), help="a line of JSON for each")
    flags = parser.parse_args()
    try:
        flags.results.parent.mkdir(parents=True, exist_ok=True)
        with flags.results.open("w") as lines:
            report, stretch = Report(sys.stdout, lines, 60 * flags.minutes), max(1, flags.minutes / 10)
            run_all(report, Run(checks_seconds=Run.checks_seconds * stretch, part_seconds=Run.part_seconds * stretch))
    except (TonnageError, OSError) as error:
        raise SystemExit(str(error)) from None
    print(f"\nProblems: {len(report.problems)}. The results are in {flags.results}")
    return int(bool(report.problems))


if __name__ == "__main__":
    raise SystemExit(main())
