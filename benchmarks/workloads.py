"""What is timed. Prompts are random tokens, so no cache of prefixes can help."""

import os
import random
from typing import NamedTuple, Protocol

THREADS = len(os.sched_getaffinity(0))


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


class Workload(NamedTuple):
    """One request with no new tokens is a prefill, and with some a decode after the prompt. In a batch, all count."""

    prompt: int
    new: int
    requests: int = 1

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.new)


WORKLOADS = {
    "decode": Workload(0, 64),
    "prefill": Workload(512, 0),
    "batch": Workload(128, 128, requests=16),
    "long-prefill": Workload(4096, 0),
    "long-decode": Workload(4096, 32),
}


class Engine(Protocol):
    name: str

    def measure(self, work: Workload) -> float:
        """Tokens a second, in one run."""

    def close(self) -> None: ...


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, 40000), k=max(1, tokens))
