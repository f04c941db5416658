"""Tonnage against its peers: in turn, on the same model, precision and threads; the best of several runs each."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from benchmarks.limits import Limits
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.models import RANDOM, model_named
from benchmarks.openvino import OpenVino
from benchmarks.peer_tools import output_of
from benchmarks.served import Served
from benchmarks.workloads import WORKLOADS, Engine, Workload
from tonnage.kernels.cpu.builds import choose_build, runnable_builds

_SHORT = ("decode", "prefill", "batch")
ROWS = {("360M", "16-bit"): tuple(WORKLOADS), ("360M", "int8"): _SHORT, ("360M", "int4"): _SHORT}
ROWS |= {("1.7B", "16-bit"): _SHORT, ("1.7B", "int8"): _SHORT[:2], ("1.7B", "int4"): _SHORT[:2]}
ROWS |= {(name, precision): _SHORT for name in RANDOM for precision in ("int8", "int4")}
ROWS |= {("3B", precision): _SHORT[:2] for precision in ("int8", "int4", "Q4_K_M", "Q4_K_M-a8")}
# Tonnage's flags. With Q4_K_M, it reads llama.cpp's file.
FLAGS = {
    "16-bit": (),
    "int8": ("--quantization", "int8"),
    "int4": ("--quantization", "int4"),
    "Q4_K_M": (),
    "Q4_K_M-a8": ("--activation-dtype", "int8"),
}


def compare(
    size: str, precision: str, works: Sequence[str], peers: Sequence[str], runs: int, baseline: str | None
) -> None:
    """Forcing Tonnage's AVX2 build on a wider processor holds the peers and the limits to AVX2 too."""
    model = model_named(size)
    only_avx2 = choose_build().startswith("avx2") and runnable_builds()[0].startswith("avx512")
    if only_avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    with ExitStack() as stack:
        engines: list[Engine] = []
        if precision.startswith("Q4_K_M"):
            engines.append(peer := LlamaCpp(model, "Q4_K_M", only_avx2))
            model = str(peer.file("Q4_K_M"))
        elif "llama.cpp" in peers:
            engines.append(LlamaCpp(model, precision, only_avx2))
        if "openvino" in peers and size in ("360M", "1.7B"):
            engines.append(stack.enter_context(closing(OpenVino(model, precision))))
        flags = FLAGS[precision]
        if baseline:
            older = stack.enter_context(closing(Served(model, *flags, command=(baseline, "serve"), name="baseline")))
            older.measure(Workload(8, 2))
            engines.append(older)
        ours = stack.enter_context(closing(Served(model, *flags)))
        ours.measure(Workload(8, 2))

        for name in works:
            work, rounds = WORKLOADS[name], []
            for _ in range(runs):  # the limit drifts as the engines do, and so takes its turn with them
                limit = Limits.measure(only_avx2).speed(model, precision, work)
                rounds.append([limit, *(engine.measure(work) for engine in (ours, *engines))])
            limit, speed, *others = map(max, zip(*rounds, strict=True))
            ratios = (f"{speed / other:.2f}x {e.name} ({other:.1f})" for e, other in zip(engines, others, strict=True))
            print(
                f"{size:<7}{precision:<10}{name:<13}{speed:7.1f} tokens/s",
                *ratios,
                f"{speed / limit:.0%} of the limit",
                *_estimate(model, flags, work, speed),
                sep="   ",
            )


def _estimate(model: str, flags: Sequence[str], work: Workload, speed: float) -> list[str]:
    """For a decode row: what `tonnage plan` says, in a process of its own so that it measures the RAM again."""
    if work.requests > 1 or not work.new:
        return []
    words = ("plan", model, *flags, "--device", "cpu", "--max-model-len", work.prompt + work.new, "--json")
    estimate = json.loads(output_of(sys.executable, "-m", "tonnage", *words))["decode_estimate"][-1]
    return [f"estimated {estimate['tokens_per_second']:.1f} ({estimate['tokens_per_second'] / speed - 1:+.0%})"]
