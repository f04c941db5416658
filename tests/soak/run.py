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

import tonnage
from tests.soak.tiny_llama import KV_BYTES_PER_TOKEN, write_tiny_llama, write_tokenizer
from tests.soak.traffic import CLIENT_TIMEOUT_SECONDS, Traffic
from tests.support.http_client import wait_until
from tests.support.server_process import ServerProcess
from tonnage.core.sizes import MIB, format_bytes, parse_size

POOL_TOKENS = 1024
TINY_POOL_BYTES = POOL_TOKENS * KV_BYTES_PER_TOKEN


def write_tiny_family(name: str, folder: Path) -> tuple[Path, int]:
    """One of the parity tests' models, and the bytes of a pool that holds POOL_TOKENS of it and a few states more."""
    from tests.support.tiny_models import build  # imports torch

    build(name, folder, max_position_embeddings=4096)
    write_tokenizer(folder)
    plan = tonnage.plan(str(folder), max_model_len=POOL_TOKENS, device="cpu")
    return folder, plan["model"]["kv_bytes"] + 8 * plan["kv_cache"]["state_pages"] * plan["kv_cache"]["page_bytes"]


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
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", help="a Hub id or folder (a tiny Llama with random weights)")
    models.add_argument("--family", help="a tiny model of tests/support/tiny_models.py, such as qwen3_5 or gemma4")
    parser.add_argument("--kv-cache-memory-bytes", type=parse_size, help="(1,024 tokens of a tiny model, else 24 MiB)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.family:
            model, pool_bytes = write_tiny_family(args.family, Path(folder))
        elif args.model:
            model, pool_bytes = args.model, 24 * MIB
        else:
            model, pool_bytes = write_tiny_llama(Path(folder)), TINY_POOL_BYTES
        pool_bytes = args.kv_cache_memory_bytes or pool_bytes
        faults = soak(model, pool_bytes, args.requests, args.concurrency, args.seed)
    print(*faults[:20], f"{len(faults)} faults" if faults else "passed", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
