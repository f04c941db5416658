"""From the start of a process to its first token, with the smallest model cached."""

import time
from contextlib import closing

from benchmarks.served import Served
from benchmarks.workloads import smol


def measure(runs: int) -> None:
    def first_token_s() -> float:
        started = time.perf_counter()
        with closing(Served(smol("135M"))) as served:
            served.complete([100], 1)
            return time.perf_counter() - started

    print(f"start to first token {min(first_token_s() for _ in range(runs + 1)):.2f} s")
