"""Tonnage as its users meet it: a server process, timed over HTTP."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.workloads import Workload, random_prompt
from tests.support.http_client import read_events, strict_json
from tests.support.server_process import SERVE, ServerProcess


class Served:
    def __init__(self, model: str, *flags: object, command: tuple[str, ...] = SERVE, name: str = "Tonnage") -> None:
        self.name = name
        self._stack = contextlib.ExitStack()
        self.server = self._stack.enter_context(ServerProcess(model, *flags, command=command))
        self.client = self.server.client()

    def measure(self, work: Workload) -> float:
        if work.requests == 1 and work.new:
            return decode_speed(list(self.arrivals(random_prompt(work.prompt), work.new + 1)))
        bodies = [_body(random_prompt(work.prompt), max(1, work.new)) for _ in range(work.requests)]
        started = time.perf_counter()
        with ThreadPoolExecutor(work.requests) as pool:
            list(pool.map(lambda body: self.client.json("/v1/completions", body), bodies))
        return work.tokens / (time.perf_counter() - started)

    def arrivals(self, prompt: Sequence[int], new: int, **fields: object) -> Iterator[tuple[float, int]]:
        """The time of each streamed event, and the tokens so far."""
        counting = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        body = _body(prompt, new) | counting | fields
        with contextlib.closing(self.client.send("/v1/completions", body)) as connection:
            connection.sock.settimeout(None)
            for event in read_events(connection.getresponse()):
                if event["choices"]:
                    yield time.perf_counter(), event["usage"]["completion_tokens"]

    def complete(self, prompt: Sequence[int], new: int, **fields: object) -> Any:
        with contextlib.closing(self.client.send("/v1/completions", _body(prompt, new) | fields)) as connection:
            connection.sock.settimeout(None)
            return strict_json(connection.getresponse().read())["choices"][0]

    def tokenize(self, **fields: object) -> list[int]:
        return list(self.client.json("/tokenize", fields)["tokens"])

    def metric(self, name: str) -> float:
        lines = self.client.request("/metrics").content.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name}{{", f"{name} ")))

    def close(self) -> None:
        self._stack.close()


def decode_speed(arrivals: Sequence[tuple[float, int]]) -> float:
    (start, first), (end, last) = arrivals[0], arrivals[-1]
    return (last - first) / (end - start)


def _body(prompt: Sequence[int], new: int) -> dict[str, object]:
    return {"prompt": list(prompt), "max_tokens": new, "temperature": 0, "ignore_eos": True}
