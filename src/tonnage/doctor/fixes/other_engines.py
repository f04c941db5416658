"""Fixes for SGLang, TGI and llama.cpp, and those that are the same for every engine."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss
from tonnage.doctor.fixes.vllm_levers import more_gpus, quantized_weights

_MAX_FRACTION = 0.95  # SGLang's activations and graphs take the rest

Advice = Iterator[tuple[Loss, str, str]]  # the loss, the flags and the effect


def other_fixes(case: Case, engine: str) -> Iterator[Fix]:
    own = {"sglang": _sglang, "tgi": _tgi, "llama.cpp": _llama_cpp}.get(engine)
    for loss, flags, effect in (*(own(case) if own else ()), *_for_any(case)):
        yield Fix(loss, flags.split(), effect, engine)
    if engine == "sglang":
        yield from (replace(fix, engine=engine) for fix in _sglang_for_memory(case))


def _for_any(case: Case) -> Advice:
    if case.kind == "host_oom_killed":
        yield Loss.HARDWARE, "", "Give it more RAM: docker run --memory, the pod's limit, or memory= in .wslconfig."
        yield Loss.EXACTNESS, "", "Use a smaller model, or a quantized copy in safetensors files."
    elif case.kind == "shm_too_small":
        yield Loss.NOTHING, "", "In Docker, add --ipc=host or --shm-size=16g to `docker run`."
        yield Loss.NOTHING, "", "In Kubernetes, mount an emptyDir with medium Memory at /dev/shm."
    elif case.kind == "prompt_too_long":
        if (left := case.context - case.int_figure("prompt")) > 0 and 0 < case.int_figure(
            "prompt"
        ) < case.requested_tokens:
            yield Loss.CONTEXT, "", f"In the request, ask for at most {left:,} tokens of output."
        elif case.int_figure("output") > case.context > 0:
            yield Loss.CONTEXT, "", f"In the request, ask for fewer than {case.context:,} tokens, less the prompt's."
        if case.int_figure("output") < case.context or not case.int_figure("output"):
            yield Loss.CONTEXT, "", "Shorten the prompt."


def _sglang(case: Case) -> Advice:
    """Its fraction covers only the weights and the cache, so it goes up for the cache and down for all else."""
    kind, fraction = case.kind, case.given_utilization
    if kind == "requests_preempted":
        yield Loss.CONCURRENCY, "--schedule-conservativeness 1.3", "Admits fewer requests, so that they can finish."
    elif kind == "prompt_too_long" and not case.has("pool_limit"):
        most = case.described.spec.max_context if case.described else 0
        if most >= max(case.requested_tokens, case.context + 1):
            yield Loss.NOTHING, f"--context-length {most}", "Admits the request, as far as the cache allows it."
    elif case.is_oom and kind != "oom_loading_weights":
        if not case.has("workspace"):
            smaller = max(0.1, (fraction or 0.85) - 0.1)
            yield Loss.CONCURRENCY, f"--mem-fraction-static {smaller:.2f}", "A smaller cache leaves room for the rest."
        if kind == "oom_cuda_graphs":
            yield Loss.CONCURRENCY, "--cuda-graph-max-bs 16", "Captures fewer and smaller graphs."
            yield Loss.SPEED, "--disable-cuda-graph", "Captures no graphs; decoding is slower."
        elif kind == "oom_at_runtime":
            chunk = max(256, case.int_figure("batched_tokens", 4096) // 2)
            yield Loss.CONCURRENCY, f"--chunked-prefill-size {chunk}", "Runs long prompts in smaller pieces."
    elif kind == "max_len_over_model_limit" and (limit := case.int_figure("model_limit")):
        yield Loss.NOTHING, f"--context-length {limit}", "Serves all that the model was made for."


def _sglang_for_memory(case: Case) -> Iterator[Fix]:
    """The fixes that give SGLang's weights and cache more room."""
    if case.kind in ("no_memory_for_cache_blocks", "requests_preempted") or case.has("pool_limit"):
        weights, free = case.figure("weights_gib"), case.figure("free_at_start_gib")
        least = case.figure("least_utilization") or (weights / free if weights and free and free > 0 else 0)
        tried = max(case.run.mentions("utilization"), default=case.given_utilization or 0.88)
        larger = min(_MAX_FRACTION, math.ceil(round(100 * max(0.83, tried, least), 2) + 5) / 100)
        if larger > max(tried, least + 0.01):
            is_sure = bool(least) and case.kind == "no_memory_for_cache_blocks"
            flags = ["--mem-fraction-static", f"{larger:.2f}"]
            yield Fix(Loss.NOTHING, flags, "Gives the weights and the cache a larger share.", doubtful=not is_sure)
    if case.kind in ("no_memory_for_cache_blocks", "oom_loading_weights"):
        renamed = {"--tensor-parallel-size": "--tp-size", "--pipeline-parallel-size": "--pp-size"}
        for fix in (*more_gpus(case), *quantized_weights(case)):
            yield replace(fix, flags=[renamed.get(word, word) for word in fix.flags])


def _tgi(case: Case) -> Advice:
    if case.kind == "oom_loading_weights":
        yield Loss.HARDWARE, "--num-shard 2", "Needs 2 GPUs, and halves the weights on each."
    elif case.is_oom:
        tokens = max(1, case.int_figure("batched_tokens", 4096) // 2)
        flags = f"--max-batch-prefill-tokens {tokens} --max-input-tokens {tokens}"
        yield Loss.CONTEXT, flags, "Halves the batch that it warms up with, and limits a prompt to that."
        if total := case.int_figure("batch_total_tokens"):
            yield Loss.CONCURRENCY, f"--max-batch-total-tokens {total // 2}", "Halves the cache."


def _llama_cpp(case: Case) -> Advice:
    if case.kind == "prompt_too_long" and case.requested_tokens:
        size = 1 << case.requested_tokens.bit_length()
        yield (
            Loss.NOTHING,
            f"--ctx-size {size} --parallel 1",
            "Admits the request, if the model and the memory allow it.",
        )
    if case.is_oom:
        yield Loss.SPEED, "", "Lower --n-gpu-layers, which leaves some layers on the CPU."
    if case.kind == "oom_profiling":
        yield Loss.CONCURRENCY, "--ubatch-size 128", "Shrinks the compute buffers."
    if case.kind == "oom_allocating_kv":
        yield Loss.EXACTNESS, "--cache-type-k q8_0", "Shrinks the cache by a quarter, and changes results slightly."
        yield Loss.CONTEXT, "--ctx-size 4096", "The cache shrinks with the context."
