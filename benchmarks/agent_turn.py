"""An agent's turn on a hybrid model: the first token after a cached history, against the prefill of what is new."""

import time
from contextlib import closing

from benchmarks.served import Served
from benchmarks.workloads import random_prompt

_CACHED, _NEW, _REPLY = 4096, 200, 16
_AROUND = 1024  # tokens on each side of the depth, over which the price of a token there is taken


def measure(model: str, runs: int) -> None:
    with closing(Served(model, "--quantization", "int8")) as served:
        rounds = [_round(served) for _ in range(runs)]
    turn, shallow, deep = map(min, zip(*rounds, strict=True))
    prefill = (deep - shallow) * _NEW / (2 * _AROUND)
    print(
        f"an agent's turn: the first token after {1000 * turn:.0f} ms, {turn / prefill:.2f}x the "
        f"{1000 * prefill:.0f} ms that {_NEW} tokens of a cold prompt take at a depth of {_CACHED:,}"
    )


def _round(served: Served) -> tuple[float, float, float]:
    history = random_prompt(_CACHED - _REPLY)
    history += served.complete(history, _REPLY, return_token_ids=True)["token_ids"]
    turn = _first_token_seconds(served, history + random_prompt(_NEW))
    shallow, deep = (_first_token_seconds(served, random_prompt(_CACHED + side)) for side in (-_AROUND, _AROUND))
    return turn, shallow, deep


def _first_token_seconds(served: Served, prompt: list[int]) -> float:
    started = time.perf_counter()
    served.complete(prompt, 1)
    return time.perf_counter() - started
