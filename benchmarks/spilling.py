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


def measure(model: str, runs: int) -> None:
    """With three quarters of the context on disk."""
    with closing(Served(model, "--kv-disk-bytes", 0)) as resident:
        pool = pool_for(resident, CONTEXT // 4)
        with closing(Served(model, *pool)) as spilling:
            prompt, spilled_bytes = random_prompt(CONTEXT), 3 * pool[1]
            (base_prefill, base_decode), (prefill, _) = (_long_request(s, prompt) for s in (resident, spilling))
            decode = max(_long_request(spilling, prompt)[1] for _ in range(runs))  # the prompt is cached by now
            bandwidth = disk_read_bytes_s(detect_hardware(Options()).disk.folder, spilled_bytes)
            bound = min(base_decode, bandwidth / spilled_bytes)
            print(f"spilled prefill  {prefill:7.1f} tokens/s   {prefill / base_prefill:.2f}x resident")
            print(
                f"spilled decode   {decode:7.1f} tokens/s   {decode / bound:.2f}x the bound of {bound:.1f}"
                f" (disk {bandwidth / 1e9:.2f} GB/s; resident {base_decode:.1f} tokens/s)"
            )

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
