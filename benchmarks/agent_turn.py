"""An agent's turn on a hybrid model: the first token after a cached history, against the prefill of what is new."""

import time
from contextlib import closing

from benchmarks.served import Served
from benchmarks.workloads import random_prompt
from tonnage import EngineArgs, LLMEngine, SamplingParams

_CACHED, _NEW, _REPLY = 4096, 200, 100
_HITS = "vllm:prefix_cache_hits_total"


def measure(model: str, runs: int) -> None:
    settings = EngineArgs(model, quantization="int8", enable_prefix_caching=False, max_num_batched_tokens=512)
    engine = LLMEngine.from_engine_args(settings)
    with closing(Served(model, "--quantization", "int8")) as served:
        rounds = [(_turn_seconds(served), _last_chunk_seconds(engine)) for _ in range(runs)]
    engine.shutdown()
    turn, prefill = map(min, zip(*rounds, strict=True))
    print(
        f"an agent's turn: the first token after {1000 * turn:.0f} ms, {turn / prefill:.2f}x the "
        f"{1000 * prefill:.0f} ms of a step of {_NEW} tokens at a depth of {_CACHED:,}"
    )


def _turn_seconds(served: Served) -> float:
    """The reply runs two tokens past the page boundary, so that its state there is cached. They count as new."""
    history = random_prompt(_CACHED + 2 - _REPLY)
    history += served.complete(history, _REPLY, return_token_ids=True)["token_ids"]
    hits, started = served.metric(_HITS), time.perf_counter()
    served.complete(history + random_prompt(_NEW - 2), 1)
    seconds = time.perf_counter() - started
    assert served.metric(_HITS) - hits == _CACHED, "the history was not cached"
    return seconds


def _last_chunk_seconds(engine: LLMEngine) -> float:
    """Without a prefix cache, whole chunks fill the history, and the last step has just the new tokens."""
    engine.add_request("cold", {"prompt_token_ids": random_prompt(_CACHED + _NEW)}, SamplingParams(max_tokens=1))
    while engine.has_unfinished_requests():
        started = time.perf_counter()
        engine.step()
    return time.perf_counter() - started
