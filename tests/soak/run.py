"""Mixed and badly behaved clients against a real server with a small pool: `python -m tests.soak.run`."""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from tests.soak.tiny_llama import KV_BYTES_PER_TOKEN, write_tiny_llama
from tests.soak.traffic import CLIENT_TIMEOUT_SECONDS, Traffic
from tests.support.http_client import wait_until
from tests.support.server_process import ServerProcess
from tonnage.core.sizes import MIB, format_bytes, parse_size

TINY_POOL_BYTES = 1024 * KV_BYTES_PER_TOKEN


def soak(model: str | Path, pool_bytes: int, requests: int, concurrency: int, seed: int = 0) -> list[str]:
    """Returns what went wrong, and prints the figures."""
    flags = ["--kv-cache-memory-bytes", pool_bytes, "--client-timeout", CLIENT_TIMEOUT_SECONDS]
    with ServerProcess(model, *flags, "--disable-uvicorn-access-log") as server:
        client = server.client()
        traffic = Traffic(client)
        at_rest = client.json("/memory")
        shares = traffic.kinds()
        kinds = Random(seed).choices(list(shares), list(shares.values()), k=requests)
        started = time.monotonic()
        with ThreadPoolExecutor(concurrency) as pool:
            runs = [pool.submit(kind, Random(f"{seed}/{index}")) for index, kind in enumerate(kinds)]
        print(f"{requests} requests, {concurrency} at once, in {time.monotonic() - started:.0f} s")
        print(", ".join(f"{count} {kind.__name__}" for kind, count in Counter(kinds).most_common()))
        faults = [
            f"request {index} ({kind.__name__}): {traceback.format_exception_only(error)[-1].strip()}"
            for index, (kind, run) in enumerate(zip(kinds, runs, strict=True))
            if (error := run.exception())
        ]
        if server.process.poll() is not None:
            return [f"the server exited with {server.process.returncode}:\n{server.log()[-3000:]}", *faults]

        try:
            wait_until(lambda: client.is_idle() and client.json("/memory")["reserve"] == at_rest["reserve"])
        except AssertionError:
            faults.append(f"pages or leases are still held: {client.json('/memory') | {'plan': ...}}")
        report, peak_bytes = client.json("/memory"), server.peak_bytes()
        planned_bytes = report["plan"]["host"]["peak_bytes"]
        moved = {name: count - at_rest["traffic"][name] for name, count in report["traffic"].items()}
        print(f"peak {format_bytes(peak_bytes)} of {format_bytes(planned_bytes)} planned")
        print(
            f"{format_bytes(moved['spill_written_bytes'])} spilled, {format_bytes(moved['spill_read_bytes'])} read back"
        )
        print(f"{moved['preemptions']} preemptions, {len(traffic.refusals)} answers of 429")

        server.process.terminate()
        demands = {
            "the peak is over the plan": peak_bytes <= planned_bytes,
            "nothing spilled": moved["spill_written_bytes"] > 0 and moved["spill_read_bytes"] > 0,
            "SIGTERM did not end the server cleanly": server.process.wait(30) == 0,
            f"the server logged a failure:\n{server.log()[-3000:]}": "Traceback" not in server.log(),
        }
        return faults + [fault for fault, met in demands.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", help="a Hub id or folder (a tiny Llama with random weights)")
    parser.add_argument("--kv-cache-memory-bytes", type=parse_size, help="(1 MiB for the tiny model, else 24 MiB)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_tiny_llama(Path(folder))
        pool_bytes = args.kv_cache_memory_bytes or (24 * MIB if args.model else TINY_POOL_BYTES)
        faults = soak(model, pool_bytes, args.requests, args.concurrency, args.seed)
    print(*faults[:20], f"{len(faults)} faults" if faults else "passed", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
