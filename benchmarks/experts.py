"""A mixture with three quarters of its experts on disk, against the same model resident, and against llama.cpp."""

import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.limits import disk_read_bytes_s
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.served import Served, decode_speed
from benchmarks.workloads import Workload, random_prompt
from tests.support.child_cgroup import child_cgroup
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.memory.experts import ExpertSizes

# A chunk reads about as much whatever its length, so prefill is timed on a short one and on a full one.
DECODE, PREFILLS = Workload(0, 48), (Workload(512, 0), Workload(2048, 0))
_COUNTERS = ("read_bytes", "cache_hits", "cache_queries")


class Round(NamedTuple):
    """The two servers' times, one right after the other, as the machine's speed drifts."""

    resident_s: float
    offloaded_s: float
    read_bytes: float
    hit_rate: float


def measure(model: str, runs: int, with_llama_cpp: bool = True) -> None:
    experts, folder = ExpertSizes(load_spec(ModelFiles.open(model), Options())), detect_hardware(Options()).disk.folder
    flags = ("--max-model-len", 4096, "--max-num-seqs", 1, "--no-enable-prefix-caching")
    off = ("--cpu-offload-params", "experts", "--cpu-offload-gb", 0.75 * experts.size_bytes(experts.moes) / GIB)
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as disk,
        closing(Served(model, *flags)) as resident,
        closing(Served(model, *flags, *off, "--kv-disk-dir", disk)) as offloaded,
    ):
        _round(resident, offloaded, PREFILLS[0])  # fills the cache
        *prefills, decode = (
            _medians([_round(resident, offloaded, work) for _ in range(runs)]) for work in (*PREFILLS, DECODE)
        )
        bandwidth, limit_bytes = disk_read_bytes_s(Path(disk), GIB), offloaded.server.peak_bytes()

    bound_s = decode.resident_s + decode.read_bytes / bandwidth
    print(f"experts on disk: peak {limit_bytes / GIB:.2f} GiB, disk {bandwidth / 1e9:.2f} GB/s; medians of {runs}")
    print(
        f"  decode  {1 / decode.offloaded_s:7.1f} tokens/s   {decode.offloaded_s / bound_s:.2f}x the resident step"
        f" ({1000 * decode.resident_s:.1f} ms) plus the read of {decode.read_bytes / MIB:.0f} MiB;"
        f" hits {decode.hit_rate:.0%}"
    )
    for work, prefill in zip(PREFILLS, prefills, strict=True):
        print(
            f"  prefill {1 / prefill.offloaded_s:7.1f} tokens/s   {prefill.resident_s / prefill.offloaded_s:.2f}x"
            f" resident ({1 / prefill.resident_s:.0f} tokens/s) on {work.prompt} tokens,"
            f" reading {prefill.read_bytes * work.prompt / MIB:.0f} MiB; hits {prefill.hit_rate:.0%}"
        )
    if with_llama_cpp:
        _measure_llama_cpp(model, limit_bytes)


def _medians(rounds: list[Round]) -> Round:
    return Round(*map(statistics.median, zip(*rounds, strict=True)))


def _round(resident: Served, offloaded: Served, work: Workload) -> Round:
    """For each token. Tokens are drawn, as greedy ones from random weights soon repeat, and then always hit."""
    prompt = random_prompt(work.prompt)

    def seconds(served: Served) -> float:
        started, arrivals = time.perf_counter(), list(served.arrivals(prompt, work.new + 1, temperature=1))
        return 1 / decode_speed(arrivals) if work.new else (arrivals[0][0] - started) / len(prompt)

    def counters() -> list[float]:
        return [offloaded.metric(f"tonnage:expert_{name}_total") for name in _COUNTERS]

    before, times = counters(), (seconds(resident), seconds(offloaded))
    read_bytes, hits, queries = (now - then for now, then in zip(counters(), before, strict=True))
    return Round(*times, read_bytes / (len(prompt) + work.new), hits / queries)


def _measure_llama_cpp(model: str, limit_bytes: int) -> None:
    """It maps its file, so the limit bounds the page cache. Pages that were cached before would not count."""
    peer = LlamaCpp(model, "16-bit")
    file = peer.file("BF16")
    try:
        with child_cgroup(limit_bytes) as launch:
            for name, work in (("decode", DECODE), (f"prefill of {PREFILLS[0].prompt}", PREFILLS[0])):
                with file.open("rb") as opened:
                    os.fdatasync(opened.fileno())
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                print(f"  llama.cpp's {name} {peer.run(work, file, 'on', launch):7.1f} tokens/s in the same memory")
    except pytest.skip.Exception as reason:
        print(f"  llama.cpp is left out, as {reason.msg}")
