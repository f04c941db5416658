"""What Python adds to one stream's decode step on the smallest model, in a real server whose kernel calls are timed."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from benchmarks.served import Served
from benchmarks.workloads import smol
from tonnage.cli.main import main
from tonnage.kernels.cpu.backend import CpuBackend, CpuProgram

_TOKENS = 256


def measure(runs: int) -> None:
    readings = []
    with closing(Served(smol("135M"), command=(sys.executable, "-m", __name__, "serve"))) as served:
        for number in range(runs + 1):
            list(served.arrivals([1000 + number], _TOKENS))
            served.server.process.send_signal(signal.SIGUSR1)
            readings.append([*map(float, served.server.wait_for(rf"reading {number}: (.*)\n")[1].split())])
    seconds, between, sending = min(readings[1:])
    print(
        f"Python: {between / seconds:.1%} of a step of {1000 * seconds / _TOKENS:.1f} ms between the kernels; "
        f"the server's thread takes {sending / seconds:.1%} of one core beside them"
    )


def _serve_timed() -> None:
    """On SIGUSR1, prints the time since the last reading: from first call to last, between calls, and for sending."""
    calls: list[tuple[float, float]] = []
    server_times = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.perf_counter(), method(*arguments)
            calls.append((started, time.perf_counter()))
            return result

        return call

    def report(*_: object) -> None:
        server_times.append(time.thread_time())
        seconds = calls[-1][1] - calls[0][0]
        between = seconds - sum(end - start for start, end in calls)
        print(f"reading {len(server_times) - 2}:", seconds, between, server_times[-1] - server_times[-2], flush=True)
        calls.clear()

    CpuProgram.run, CpuBackend.sample = timed(CpuProgram.run), timed(CpuBackend.sample)
    signal.signal(signal.SIGUSR1, report)
    main()


if __name__ == "__main__":
    _serve_timed()
