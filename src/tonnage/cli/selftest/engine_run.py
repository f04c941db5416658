"""Runs an engine on random weights, and measures its memory against the plan and its steps. It is a child's task."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from tonnage.cli.selftest.samples import Sample
from tonnage.core.errors import TonnageError
from tonnage.core.process import resident_bytes
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.startup.gpu_context import with_measured_context
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.plan import Plan
from tonnage.spec.model import ModelSpec
from tonnage.spec.weights.layout import bundle_bytes

TOP_K = Sampling(0.8, 50, 0.9)
REPEATING = Sampling(logit_bias={7: 100.0})  # so that there is always an n-gram to draft from


class Decode(NamedTuple):
    """A batch that decodes."""

    name: str
    requests: int
    prompt_tokens: int
    sampling: Sampling = Sampling()


class Workload(NamedTuple):
    """What is timed."""

    decodes: Sequence[Decode]
    prefills: Sequence[int]
    steps: int = 48
    repeats: int = 3


class Engine(NamedTuple):
    """A running engine, with what it was made from."""

    core: EngineCore
    spec: ModelSpec
    plan: Plan


@contextmanager
def random_engine(sample: Sample, gpu: Gpu | None) -> Iterator[Engine]:
    files, spec, plan, options = sample.prepare(gpu and with_measured_context((gpu,))[0])
    with closing(EngineCore(files, spec, plan, options)) as core:
        yield Engine(core, spec, plan)


def measure_engine(send: Callable[..., None], sample: Sample, gpu: Gpu | None, load: Workload) -> None:
    """Memory comes first, after the kinds of request that take the most of it."""
    started = time.monotonic()
    with random_engine(sample, gpu) as engine:
        send(name="start", seconds=time.monotonic() - started)
        demanding = Sampling(0.8, 50, 0.9, repetition_penalty=1.1, logprobs=2, prompt_logprobs=1)
        for tokens in (*load.prefills[-1:], *[2] * max(each.requests for each in load.decodes)):
            add_random_sequence(engine, tokens, 2, demanding)
        drain(engine.core)
        _send_memory(send, engine.plan, gpu)
        for each in load.decodes:
            seconds, step_tokens, size_bytes = _decode(engine, each, load.steps)
            rates = {"tokens_per_s": step_tokens / seconds, "read_gb_per_s": size_bytes / seconds / 1e9}
            send(name=each.name, ms=1000 * seconds, **rates)
        for tokens in load.prefills:
            seconds = statistics.median([_prefill(engine, tokens) for _ in range(load.repeats)])
            send(name=f"prefill of {tokens}", ms=1000 * seconds, tokens_per_s=tokens / seconds)


def add_random_sequence(
    engine: Engine, prompt_tokens: int, new_tokens: int, sampling: Sampling | None = None
) -> SequenceInput:
    prompt = random.choices(range(engine.spec.vocab_size), k=prompt_tokens)
    seq_input = SequenceInput(prompt, new_tokens, sampling or Sampling())
    engine.core.add(seq_input)
    return seq_input


def drain(core: EngineCore) -> None:
    while core.has_work():
        _step(core)


def _step(core: EngineCore) -> list[int]:
    """The sequence of each new token."""
    outputs = core.step()
    if errors := [output.error for output in outputs if output.error]:
        raise errors[0]
    return [output.seq_id for output in outputs if output.token is not None]


def _send_memory(send: Callable[..., None], plan: Plan, gpu: Gpu | None) -> None:
    """The driver counts every program on the GPU, so another that grows meanwhile shows as ours."""
    figures = {"host memory": (plan.host.peak_bytes, resident_bytes().peak)}
    if gpu and gpu.capability and not gpu.unified:
        import torch

        used_bytes = gpu.free_bytes - torch.cuda.mem_get_info()[0]
        figures = {"device memory": (sum(plan.devices[0].items.values()), used_bytes), **figures}
    for name, (planned, measured) in figures.items():
        problem = {"problem": "more than the plan"} if measured > planned else {}
        reserve = {"of_which_for_requests_mib": plan.host.reserve_bytes / MIB} if name == "host memory" else {}
        send(name=name, measured_mib=measured / MIB, planned_mib=planned / MIB, **reserve, **problem)


def _decode(engine: Engine, batch: Decode, steps: int) -> tuple[float, float, float]:
    """Of a step: its seconds, its tokens, and the bytes of all weights but the embedding, and of the KV cache."""
    core, spec, plan = engine
    new_tokens = plan.max_model_len - batch.prompt_tokens
    seq_inputs = [
        add_random_sequence(engine, batch.prompt_tokens, new_tokens, batch.sampling) for _ in range(batch.requests)
    ]
    drawn: Counter[int] = Counter()
    while min(drawn[seq_input.seq_id] for seq_input in seq_inputs) < min(8, steps + 1):
        drawn.update(_step(core))
    started = time.perf_counter()
    tokens = sum(len(_step(core)) for _ in range(steps))
    seconds = (time.perf_counter() - started) / steps
    for seq_input in seq_inputs:
        core.abort(seq_input.seq_id)
    drain(core)
    if tokens < batch.requests * steps:
        raise TonnageError(f"{batch.requests} requests of {batch.prompt_tokens} tokens do not decode together here")
    length = batch.prompt_tokens + (drawn.total() + tokens // 2) // batch.requests
    cache_bytes = batch.requests * plan.cache.pages_for(length, 1) * plan.cache.page_bytes
    weight_bytes = bundle_bytes([each for each in spec.weights if spec.tied or each != spec.embedding], spec.dtype)
    return seconds, tokens / steps, weight_bytes + cache_bytes


def _prefill(engine: Engine, tokens: int) -> float:
    add_random_sequence(engine, tokens, 1)
    started = time.perf_counter()
    drain(engine.core)
    return time.perf_counter() - started
