"""The fixes for each kind of vLLM's failures, in the flags of the version that failed."""

import math
from collections.abc import Callable
from dataclasses import replace

from tonnage.core.sizes import GIB
from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss
from tonnage.doctor.fixes.vllm_levers import (
    SAFE_UTILIZATION,
    WEIGHTS_FRACTION,
    Fixes,
    fewer_requests,
    fix_of,
    free_wasted_memory,
    guess_of,
    lower_utilization,
    more_gpus,
    narrow_kv_type,
    narrower_cache,
    profile_could_suffice,
    raise_utilization,
    shorter_flags,
    smaller_profile,
    smaller_weights,
    stop_others,
)
from tonnage.doctor.log.patterns import EARLIEST, Version

_WORKING_GIB = 1.5  # what the profiling run and the runtime usually take

# The release that brought each flag, or made it work.
_SINCE: dict[str, Version] = {
    "--enforce-eager": (0, 2, 6),
    "--kv-cache-dtype": (0, 3),
    "--enable-chunked-prefill": (0, 4, 2),
    "--quantization": (0, 4, 2),
    "--pipeline-parallel-size": (0, 5, 1),
    "--cpu-offload-gb": (0, 5, 3),
    "--limit-mm-per-prompt": (0, 5, 5),
}


def vllm_fixes(case: Case) -> Fixes:
    for fix in _BY_KIND[case.kind](case):
        since = max((_SINCE.get(flag, EARLIEST) for flag in fix.flags), default=EARLIEST)
        is_old_flag = since < (0, 3)  # too old to need a caveat
        if case.surely_has(since) or (is_old_flag and case.may_have(since)):
            yield fix
        elif case.may_have(since):
            yield replace(fix, effect=f"{fix.effect} It needs vLLM {'.'.join(map(str, since))} or later.")


def _small_cache(case: Case) -> Fixes:
    if case.on_cpu:
        scaled_gib = 4 * case.context / case.capacity if case.capacity else 0  # from vLLM's default of 4 GiB
        needed_gib = case.context_gib or scaled_gib
        space = {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(needed_gib) + 1 if needed_gib else 4)}
        effect = "Gives the cache that many GiB of RAM, beside the weights."
        yield Fix(Loss.NOTHING, [], effect, environment=space, doubtful=not needed_gib)
    elif case.figure("kv_cache_memory_bytes"):
        flags = f"--kv-cache-memory-bytes {math.ceil((case.context_gib + 0.02) * GIB)}" if case.context_gib else ""
        yield fix_of(Loss.NOTHING, flags, "Raise the cache's fixed size, if the GPU has room, or leave that flag out.")
    else:
        yield from raise_utilization(case)
        yield from smaller_profile(case)
        yield from more_gpus(case)
        yield from smaller_weights(case, case.shortfall_gib)
    has_cache = case.kind == "context_exceeds_kv"
    if has_cache:
        yield from narrower_cache(case)
    if has_cache and case.capacity:
        yield fix_of(Loss.CONTEXT, shorter_flags(case, case.capacity), "Starts as it is, and refuses longer requests.")
    elif has_cache or (not case.is_chunked and not 0 < case.context <= 2048 and profile_could_suffice(case)):
        tokens = 2048 if not has_cache else min(4096, case.context // 2 or 4096)
        yield guess_of(
            Loss.CONTEXT, f"--max-model-len {tokens}", "A short context needs less; raise it once it starts."
        )


def _loading(case: Case) -> Fixes:
    weights, total = case.weights_gib, case.total_gib
    if not (weights and total) or weights < total:
        yield from free_wasted_memory(case)
    yield from more_gpus(case)
    usable_gib = case.total_gib and WEIGHTS_FRACTION * (case.total_gib - case.others_gib)
    yield from smaller_weights(case, case.weights_gib - usable_gib if case.weights_gib and usable_gib else None)
    if not case.is_quantized and not (weights and usable_gib and weights / 3 > usable_gib):
        effect = "Use an AWQ or GPTQ copy of the model, which is under a third of the size."
        yield Fix(Loss.EXACTNESS, [], effect, doubtful=not (weights and usable_gib))


def _profiling(case: Case) -> Fixes:
    yield from free_wasted_memory(case)
    yield from smaller_profile(case)
    yield from more_gpus(case)
    yield from smaller_weights(case, None)
    if not case.is_chunked and not 0 < case.context <= 2048:
        tokens = max(2048, case.context // 4) if case.context else 4096
        yield fix_of(Loss.CONTEXT, f"--max-model-len {tokens}", "The profiling run shrinks with the context.")


def _allocating(case: Case) -> Fixes:
    yield from free_wasted_memory(case)
    if fixed := case.figure("kv_cache_memory_bytes"):
        yield fix_of(
            Loss.CONCURRENCY, "", f"Lower --kv-cache-memory-bytes from {fixed / GIB:.1f} GiB, or leave it out."
        )
    else:
        yield from lower_utilization(case)


def _graphs(case: Case) -> Fixes:
    yield from _allocating(case)
    yield from fewer_requests(case, "fewer and smaller graphs")
    if not case.is_on("enforce_eager"):
        yield fix_of(Loss.SPEED, "--enforce-eager", "Captures no graphs; decoding is slower.")


def _sampler(case: Case) -> Fixes:
    yield from fewer_requests(case, "a quarter of the sampler's memory")
    yield from _allocating(case)


def _serving(case: Case) -> Fixes:
    if case.has("swap"):
        swap = 2 * math.ceil(case.swap_space_gib)
        yield fix_of(Loss.NOTHING, f"--swap-space {swap}", "Doubles the host RAM for preempted requests.")
    else:
        yield from _allocating(case)
        batched = case.int_figure("batched_tokens", 2048)
        if not case.is_chunked and not case.is_multimodal:
            yield fix_of(Loss.NOTHING, "--enable-chunked-prefill", "Runs a long prompt in pieces.")
        elif case.is_chunked and batched > 512 and not case.is_multimodal:
            yield fix_of(Loss.CONCURRENCY, f"--max-num-batched-tokens {batched // 2}", "Halves the largest step.")
    yield from fewer_requests(case, "less memory in a step")


def _free(case: Case) -> Fixes:
    free, total = case.figure("free_gib"), case.total_gib
    if case.figure("cache_gib"):  # a CPU's weights are loaded by now
        yield from _cache_within_ram(case, int((free or 0) - 1))
        return
    if case.on_cpu and total and free is not None:  # RAM is never as empty as a GPU can be
        effect = f"Free {case.utilization * total - free:.1f} GiB of RAM, by stopping other processes."
        yield guess_of(Loss.NOTHING, "", effect)
    elif free is None or not total or total - free > 1:
        yield stop_others(case)
    if free is None or not total or (percent := int(100 * (free - 0.2) / total)) <= 0:
        return
    asked_gib, flags = percent * total / 100, f"--gpu-memory-utilization {percent / 100:g}"
    cache_gib = asked_gib - (case.weights_gib or 0) - _WORKING_GIB
    effect = f"Asks for {asked_gib:.1f} GiB, which must hold the weights and the cache."
    if cache_gib <= 0:
        return
    if not case.weights_gib or not case.token_gib or cache_gib >= (case.context_gib or 0):
        yield fix_of(Loss.CONCURRENCY, flags, effect)
    elif (tokens := int(cache_gib / case.token_gib) // 256 * 256) > 0:
        yield fix_of(Loss.CONTEXT, f"{flags} {shorter_flags(case, tokens)}", f"{effect} The context is cut to fit.")


def _cache_within_ram(case: Case, gib: int) -> Fixes:
    if gib >= 1:
        tokens = int(gib / case.token_gib) // 256 * 256 if case.token_gib else case.context
        flags = ["--max-model-len", str(tokens)] if 0 < tokens < case.context else []
        effect = "Gives the cache that many GiB, which are free. Leave --kv-cache-memory-bytes out."
        space = {"VLLM_CPU_KVCACHE_SPACE": str(gib)}
        yield Fix(Loss.CONTEXT if flags else Loss.CONCURRENCY, flags, effect, environment=space)
    yield fix_of(Loss.HARDWARE, "", "Give it more RAM, or stop other processes.")


def _preempted(case: Case) -> Fixes:
    running = case.int_figure("running")
    if running > 1:
        fewer = min(running, case.sequences) * 3 // 4 or 1
        effect = f"{running} requests filled the cache. With {fewer} it has room for them to grow, and the rest wait."
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", effect)
    elif case.sequences > 1:
        effect = "Runs fewer requests at once, and the rest wait. Halve it until the warnings stop."
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {case.sequences // 2}", effect)
    if case.on_cpu:
        yield fix_of(Loss.NOTHING, "", "Raise VLLM_CPU_KVCACHE_SPACE, the GiB of RAM that the cache takes.")
        return
    if max(case.tried_utilizations) < SAFE_UTILIZATION and not case.figure("kv_cache_memory_bytes"):
        effect = f"Up from {case.utilization:g}: a larger cache holds more requests."
        yield guess_of(Loss.NOTHING, f"--gpu-memory-utilization {SAFE_UTILIZATION}", effect)
    if kv_type := narrow_kv_type(case):
        effect = "The cache holds twice the tokens, and results change slightly."
        yield fix_of(Loss.EXACTNESS, f"--kv-cache-dtype {kv_type}", effect)
    yield from more_gpus(case)


def _disturbed(_: Case) -> Fixes:
    yield fix_of(Loss.NOTHING, "", "Start again once nothing else on this GPU is starting or stopping.")


def _state(case: Case) -> Fixes:
    if blocks := case.int_figure("state_blocks"):
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {blocks}", f"Runs {blocks} requests at once.")
    if max(case.tried_utilizations) < SAFE_UTILIZATION and not case.takes_what_is_free:
        yield guess_of(Loss.NOTHING, f"--gpu-memory-utilization {SAFE_UTILIZATION}", "Makes room for more blocks.")


def _killed(case: Case) -> Fixes:
    if case.on_cpu:
        yield fix_of(Loss.CONCURRENCY, "", "Lower VLLM_CPU_KVCACHE_SPACE, the GiB of RAM that the cache takes.")
    elif (case.is_v0 or case.figure("swap_gib")) and case.figure("swap_space") != 0:
        gib = case.figure("swap_gib") or case.swap_space_gib * case.tensor
        yield fix_of(Loss.NOTHING, "--swap-space 0", f"Frees the {gib:g} GiB of RAM kept for preempted requests.")
    if offloaded := case.figure("cpu_offload_gb"):
        yield fix_of(Loss.HARDWARE, "", f"Lower --cpu-offload-gb, which keeps {offloaded:g} GiB a GPU in RAM.")


def _heads(case: Case) -> Fixes:
    asked = case.tensor
    sizes = [size for size in range(1, min(asked, 1024)) if case.divides_heads(size)] or [1]
    whole = max(size for size in sizes if asked % size == 0)
    flags = f"--tensor-parallel-size {whole} --pipeline-parallel-size {asked // whole * case.pipeline}"
    yield fix_of(Loss.NOTHING, flags, f"Uses all {asked * case.pipeline} GPUs, by giving each some of the layers.")
    idle = (asked - sizes[-1]) * case.pipeline
    yield fix_of(Loss.CONCURRENCY, f"--tensor-parallel-size {sizes[-1]}", f"Leaves {idle} of the GPUs idle.")


def _over_limit(case: Case) -> Fixes:
    if limit := case.int_figure("model_limit"):
        yield fix_of(Loss.NOTHING, f"--max-model-len {limit}", "Serves all the context that the model was made for.")
    yield fix_of(
        Loss.EXACTNESS, "", "If the model's card gives RoPE scaling for a longer context, add it to the config."
    )
    if case.may_have((0, 5, 4)):
        effect = "Lifts the check. Past its own limit, the model's output is poor, and it may crash."
        yield Fix(Loss.EXACTNESS, [], effect, environment={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})


def _too_long(case: Case) -> Fixes:
    most = case.described.spec.max_context if case.described else None
    least = max(case.requested_tokens, case.context + 1)
    wanted = most or 2 ** math.ceil(math.log2(least))
    longer = min(wanted, case.capacity or wanted)
    if longer >= least:
        doubts = [name for name, known in (("model", most), ("cache", case.capacity)) if not known]
        effect = "Admits the request" + (f", as far as the {' and the '.join(doubts)} allow it." if doubts else ".")
        yield Fix(Loss.NOTHING, ["--max-model-len", str(longer)], effect, doubtful=bool(doubts))


_BY_KIND: dict[str, Callable[[Case], Fixes]] = {
    "context_exceeds_kv": _small_cache,
    "no_memory_for_cache_blocks": _small_cache,
    "free_memory_below_utilization": _free,
    "oom_loading_weights": _loading,
    "oom_profiling": _profiling,
    "oom_allocating_kv": _allocating,
    "oom_cuda_graphs": _graphs,
    "oom_sampler_warmup": _sampler,
    "oom_at_runtime": _serving,
    "profiling_disturbed": _disturbed,
    "max_num_seqs_exceeds_state": _state,
    "host_oom_killed": _killed,
    "tp_heads_not_divisible": _heads,
    "max_len_over_model_limit": _over_limit,
    "prompt_too_long": _too_long,
    "requests_preempted": _preempted,
    "shm_too_small": lambda _: iter(()),
}
