"""What spilling costs a request that needs it, and one that does not."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.limits import disk_read_bytes_s
from benchmarks.served import Served, decode_speed
from benchmarks.workloads import WORKLOADS, random_prompt
from tonnage.core.options import Options
from tonnage.planner.hardware.detect import detect_hardware

CONTEXT, NEW = 8000, 24


def pool_for(served: Served, tokens: int) -> tuple[str, int]:
    cache = served.client.json("/memory")["plan"]["kv_cache"]
    return "--kv-cache-memory-bytes", tokens // cache["page_tokens"] * cache["page_bytes"]


def _long_request(served: Served, prompt: list[int]) -> tuple[float, float]:
    """Its prefill and decode speeds."""
    started, arrivals = time.perf_counter(), list(served.arrivals(prompt, NEW + 1))
    return len(prompt) / (arrivals[0][0] - started), decode_speed(arrivals)


def _compare_long_requests(
    resident: Served, spilling: Served, prompt: list[int], spilled_bytes: int, runs: int
) -> None:
    """The bound is for a disk whose reads overlap the arithmetic, and the sum for one whose reads cannot."""
    base_prefill, prefill = (_long_request(served, prompt)[0] for served in (resident, spilling))
    print(f"spilled prefill  {prefill:7.1f} tokens/s   {prefill / base_prefill:.2f}x resident")
    folder = detect_hardware(Options()).disk.folder

    def one_round() -> tuple[float, ...]:
        speeds = (_long_request(served, prompt)[1] for served in (resident, spilling))  # the prompt is cached by now
        return (*speeds, disk_read_bytes_s(folder, spilled_bytes))

    base_decode, decode, bandwidth = map(max, zip(*(one_round() for _ in range(runs)), strict=True))
    arithmetic_s, reads_s, step_s = 1 / base_decode, spilled_bytes / bandwidth, 1 / decode
    bound = 1 / max(arithmetic_s, reads_s)
    print(
        f"spilled decode   {decode:7.1f} tokens/s   {decode / bound:.2f}x the bound of {bound:.1f}"
        f" (disk {bandwidth / 1e9:.2f} GB/s; resident {base_decode:.1f} tokens/s)"
    )
    print(
        f"spilled step     {1e3 * step_s:7.1f} ms         {step_s / (arithmetic_s + reads_s):.2f}x the sum of"
        f" a resident step ({1e3 * arithmetic_s:.1f} ms) and the reads ({1e3 * reads_s:.1f} ms)"
    )


def measure(model: str, runs: int) -> None:
    """With three quarters of the context on disk."""
    with closing(Served(model, "--kv-disk-bytes", 0)) as resident:
        pool = pool_for(resident, CONTEXT // 4)
        with closing(Served(model, *pool)) as spilling:
            prompt = random_prompt(CONTEXT)
            _compare_long_requests(resident, spilling, prompt, 3 * pool[1], runs)

            short = WORKLOADS["decode"]
            rounds = [(resident.measure(short), spilling.measure(short)) for _ in range(3 * runs)]
            off, on = map(max, zip(*rounds, strict=True))
            print(f"short request    {on:7.1f} tokens/s   {on / off:.3f}x its speed with spilling off")
            with closing(spilling.arrivals(prompt, 8192 - CONTEXT)) as long, ThreadPoolExecutor(1) as pool_thread:
                next(long)
                rest = pool_thread.submit(list, long)
                beside = spilling.measure(short)
                assert not rest.done(), "the spilled request ended too soon"
            print(f"beside a spilled {beside:7.1f} tokens/s   {beside / spilling.measure(short):.2f}x its speed alone")
