"""Fixes for vLLM, in the flags of the version that failed. None is offered that the log shows cannot help."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from tonnage.core.sizes import GIB
from tonnage.doctor.case import Case
from tonnage.doctor.causes import requested_tokens
from tonnage.doctor.findings import Fix, Loss
from tonnage.doctor.forms import Version

Fixes = Iterator[Fix]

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
# Above the first share, CUDA graphs that the budget does not count may not fit. Above the second, nothing else does.
_ROOMY_SHARE, _MOST_SHARE = 0.95, 0.98
_STOP_OTHERS = "Stop the other processes on this GPU (nvidia-smi lists them), or choose another GPU."


def vllm_fixes(case: Case) -> Fixes:
    for fix in _BY_KIND[case.kind](case):
        since = max((_SINCE.get(flag, (0,)) for flag in fix.flags), default=(0,))
        if case.surely_has(since) or (since < (0, 3) and case.may_have(since)):
            yield fix
        elif case.may_have(since):
            yield replace(fix, effect=f"{fix.effect} It needs vLLM {'.'.join(map(str, since))} or later.")


def _fix(loss: Loss, flags: str, effect: str) -> Fix:
    return Fix(loss, flags.split(), effect)


def _giving(case: Case, loss: Loss, flags: str, effect: str, tokens: int | None) -> Fixes:
    """With the context cut to what the cache would then hold, so that the server does start."""
    if tokens is None:
        yield _fix(loss, flags, f"{effect} It may not be enough alone.")
    elif not case.context:
        yield from [_fix(loss, flags, f"{effect} The cache holds about {tokens:,} tokens.")] if tokens else []
    elif tokens >= case.context:
        requests = f" ({tokens // case.context} requests of it at once)" * (tokens >= 2 * case.context)
        yield _fix(loss, flags, f"{effect} The cache holds about {tokens:,} tokens: the full context{requests}.")
    elif tokens > max(case.capacity, 255):
        yield _fix(Loss.CONTEXT, f"{flags} {_shorter(case, tokens)}", f"{effect} The context is cut to what then fits.")


def _shorter(case: Case, tokens: int) -> str:
    """At 32K or less, V0 would stop chunking by itself, and its profiling run would grow."""
    cliff = case.is_v0 and case.is_chunked and tokens <= 32768 < case.context and not case.is_on("chunked")
    return f"--max-model-len {tokens}" + " --enable-chunked-prefill" * cliff


def _small_cache(case: Case) -> Fixes:
    needed = case.token_gib * case.context if case.token_gib and case.context else None
    if case.on_cpu:
        scaled = 4 * case.context / case.capacity if case.capacity else 40
        space = {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(needed or scaled) + 1)}
        yield Fix(Loss.NOTHING, [], "Gives the cache that many GiB of RAM.", environment=space)
    elif case.figure("kv_cache_memory_bytes"):
        flags = f"--kv-cache-memory-bytes {math.ceil((needed + 0.02) * GIB)}" if needed else ""
        yield _fix(Loss.NOTHING, flags, "Raise the cache's fixed size, if the GPU has room, or leave that flag out.")
    else:
        yield from _larger_share(case)
        yield from _smaller_profile(case)
        yield from _more_gpus(case)
        yield from _smaller_weights(case, case.shortfall_gib)
    has_cache = case.kind == "context_exceeds_kv"
    if has_cache and not case.has_narrow_kv and not case.on_cpu and (not case.is_latent or case.surely_has((0, 11))):
        name = "fp8" if case.surely_has((0, 4, 1)) else "fp8_e5m2"
        doubled = case.tokens_with(case.kv_gib or 0) or 2 * case.capacity or None
        effect = "Halves the cache of a token, and changes results slightly."
        yield from _giving(case, Loss.EXACTNESS, f"--kv-cache-dtype {name}", effect, doubled)
    if has_cache and case.capacity:
        yield _fix(Loss.CONTEXT, _shorter(case, case.capacity), "Starts as it is, and refuses longer requests.")
    elif has_cache or (not case.is_chunked and not 0 < case.context <= 2048):
        tokens = 2048 if not has_cache else min(4096, case.context // 2 or 4096)
        yield _fix(Loss.CONTEXT, f"--max-model-len {tokens}", "A short context needs less; raise it once it starts.")


def _larger_share(case: Case) -> Fixes:
    share, total = case.utilization, case.least_total_gib
    if case.takes_what_is_free:
        if share < 1:
            yield _fix(Loss.NOTHING, "", "Leave out the utilization flag: this version then takes all that is free.")
        return
    shares = [percent / 100 for percent in range(round(share * 100) + 1, round(_MOST_SHARE * 100) + 1)]
    if not shares:
        return

    def tokens(larger: float) -> int | None:
        return case.tokens_with((larger - share) * total) if total else None

    enough = (larger for larger in shares if case.context and (tokens(larger) or 0) >= case.context)
    chosen = next(enough, _ROOMY_SHARE if share < _ROOMY_SHARE else _MOST_SHARE)
    if tokens(chosen) == 0:
        chosen = _MOST_SHARE
    eager = chosen > _ROOMY_SHARE and not case.is_on("enforce_eager") and not case.has("graphs_counted")
    flags = f"--gpu-memory-utilization {chosen:g}" + " --enforce-eager" * eager
    effect = f"Up from {share:g}{'' if case.figure('utilization') else ' (the default)'}"
    effect += ", which leaves no room for CUDA graphs, so decoding is slower." if eager else "."
    yield from _giving(case, Loss.SPEED if eager else Loss.NOTHING, flags, effect, tokens(chosen))


def _smaller_profile(case: Case) -> Fixes:
    activations, batched = case.profile_gib, case.count("batched_tokens")
    can_suffice = activations is None or activations > max(0.5, case.shortfall_gib or 0)
    if not case.is_chunked and not case.is_multimodal and not 0 < case.context <= 4096:
        effect = "Profiles 2,048 tokens at a time, not the whole context."
        flags = "--enable-chunked-prefill --max-num-batched-tokens 2048"
        if case.kind == "oom_profiling":
            yield _fix(Loss.NOTHING, flags, effect)
        else:  # the sampler's part of the peak stays
            freed = activations and case.context and min(activations * (1 - 2048 / case.context), activations - 1.3)
            yield from _giving(case, Loss.NOTHING, flags, effect, case.tokens_with(max(0, freed)) if freed else None)
    elif case.is_chunked and batched > 2048 and not case.is_multimodal and can_suffice:
        effect = f"Profiles 2,048 tokens, not {batched:,}. Long prompts take more steps."
        yield _fix(Loss.CONCURRENCY, "--max-num-batched-tokens 2048", effect)
    if case.sequences > 16 and can_suffice:
        what = "images" if case.is_multimodal and case.is_v0 else "requests"
        fewer = 16 if what == "images" or case.sequences <= 64 else 64
        effect = f"Profiles {fewer} dummy {what}, not {case.sequences}, and runs {fewer} requests at once."
        yield _fix(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", f"{effect} What it frees shows only in a new start.")
    if case.is_multimodal and not case.is_v0:
        limits = '{"image":1,"video":0}' if case.surely_has((0, 8, 5)) else "image=1,video=0"
        yield _fix(
            Loss.CONCURRENCY, f"--limit-mm-per-prompt {limits}", "Profiles one image and no video, and takes no more."
        )
    if case.has("graphs_counted") and not case.is_on("enforce_eager") and (graphs := case.figure("graphs_gib")):
        effect = "Gives the cache the memory of the CUDA graphs; decoding is slower."
        yield from _giving(case, Loss.SPEED, "--enforce-eager", effect, case.tokens_with(graphs))


def _more_gpus(case: Case) -> Fixes:
    ranks, weights, total = case.tensor * case.pipeline, case.weights_gib, case.total_gib
    factor = 2
    if case.kind == "oom_loading_weights" and weights and total:
        factor = max(2, 2 ** math.ceil(math.log2(weights / (0.8 * total))))
    splits = case.divides_heads(factor * case.tensor) and factor * case.tensor <= 8
    if not splits and (case.gpu_count or 0) // ranks > factor:
        factor = (case.gpu_count or 0) // ranks
    flags = (
        f"--tensor-parallel-size {factor * case.tensor}"
        if splits
        else f"--pipeline-parallel-size {factor * case.pipeline}"
    )
    spare = (case.gpu_count or 0) >= factor * ranks
    effect = f"{'Uses' if spare else 'Needs'} {factor * ranks} GPUs, and divides the weights among them."
    loss = Loss.NOTHING if spare else Loss.HARDWARE
    if case.kind.startswith("oom_"):
        yield _fix(loss, flags, effect)
        return
    tokens = case.tokens_with(weights * (1 - 1 / factor) - 1) if weights else None  # NCCL's buffers take about 1 GiB
    cache_splits = not splits or not (case.is_latent or (case.kv_heads or math.inf) <= case.tensor)
    yield from _giving(case, loss, flags, effect, tokens and tokens * (factor if cache_splits else 1))


def _smaller_weights(case: Case, short_gib: float | None) -> Fixes:
    weights, loading = case.weights_gib, case.kind.startswith("oom_")
    if short_gib is not None and short_gib > 0 and weights and short_gib + 0.5 < 0.8 * weights:
        gib = math.ceil(short_gib + 0.5 + (case.figure("cpu_offload_gb") or 0))
        effect = f"Keeps {gib} GiB of weights in host RAM and copies them in for each token, which is far slower."
        yield _fix(Loss.SPEED, f"--cpu-offload-gb {gib}", effect)
    wide = "float32" in case.run.settings.get("dtype", "")
    if wide or not case.is_quantized:
        flags, effect = (
            "--dtype half" if wide else "--quantization fp8",
            "Halves the weights, and changes results slightly.",
        )
        old_gpu = case.gpu and case.gpu.capability and case.gpu.capability < (8, 0)
        if old_gpu and not wide:
            return
        if not loading:
            yield from _giving(
                case, Loss.EXACTNESS, flags, effect, case.tokens_with(0.4 * weights) if weights else None
            )
        elif not (weights and case.total_gib) or 0.6 * weights < case.total_gib:
            yield _fix(Loss.EXACTNESS, flags, effect)


def _neighbours(case: Case) -> Fixes:
    if case.others_gib:
        yield _fix(Loss.NOTHING, "", _STOP_OTHERS)
    unallocated, tried = case.figure("unallocated_gib") or 0, case.figure("tried_gib") or 0
    if unallocated >= max(1, tried):  # PyTorch prints its hint about fragmentation every time, but this is rare
        effect = f"PyTorch holds {unallocated:.1f} GiB in pieces too small to use; this lets it join them."
        yield Fix(Loss.NOTHING, [], effect, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def _loading(case: Case) -> Fixes:
    yield from _neighbours(case)
    yield from _more_gpus(case)
    room = case.total_gib and 0.8 * (case.total_gib - case.others_gib)
    yield from _smaller_weights(case, case.weights_gib - room if case.weights_gib and room else None)
    if not case.is_quantized:
        yield _fix(Loss.EXACTNESS, "", "Use an AWQ or GPTQ copy of the model, which is under a third of the size.")


def _profiling(case: Case) -> Fixes:
    yield from _neighbours(case)
    yield from _smaller_profile(case)
    yield from _more_gpus(case)
    yield from _smaller_weights(case, None)
    if not case.is_chunked and not 0 < case.context <= 2048:
        tokens = max(2048, case.context // 4) if case.context else 4096
        yield _fix(Loss.CONTEXT, f"--max-model-len {tokens}", "The profiling run shrinks with the context.")


def _smaller_share(case: Case) -> Fixes:
    """Memory outside the cache is what ran out."""
    total, share = case.total_gib, min(case.utilization, _ROOMY_SHARE)
    wanted = max(2, 1.5 * (case.figure("tried_gib") or 0)) + case.others_gib * (case.kind == "oom_allocating_kv")
    lower = round(share - max(0.05, math.ceil(100 * wanted / total) / 100 if total else 0), 2)
    tokens = case.tokens_with((lower - case.utilization) * total) if total else None
    if lower <= 0 or tokens == 0 or (total and lower * total < (case.weights_gib or 0)):
        return
    flags = f"--gpu-memory-utilization {lower:g}"
    effect = f"Down from {case.utilization:g}: a smaller cache leaves room for the rest."
    if tokens is not None and tokens < case.context:
        yield _fix(Loss.CONTEXT, f"{flags} {_shorter(case, tokens)}", f"{effect} The context is cut to what then fits.")
    else:
        yield _fix(Loss.CONCURRENCY, flags, effect + (f" It holds about {tokens:,} tokens." if tokens else ""))


def _fewer_requests(case: Case, what: str) -> Fixes:
    if fewer := case.sequences // 4:
        yield _fix(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", f"Runs {fewer} requests at once, which takes {what}.")


def _allocating(case: Case) -> Fixes:
    yield from _neighbours(case)
    if fixed := case.figure("kv_cache_memory_bytes"):
        yield _fix(Loss.CONCURRENCY, "", f"Lower --kv-cache-memory-bytes from {fixed / GIB:.1f} GiB, or leave it out.")
    else:
        yield from _smaller_share(case)


def _graphs(case: Case) -> Fixes:
    yield from _allocating(case)
    yield from _fewer_requests(case, "fewer and smaller graphs")
    if not case.is_on("enforce_eager"):
        yield _fix(Loss.SPEED, "--enforce-eager", "Captures no graphs; decoding is slower.")


def _sampler(case: Case) -> Fixes:
    yield from _fewer_requests(case, "a quarter of the sampler's memory")
    yield from _allocating(case)


def _serving(case: Case) -> Fixes:
    if case.has("swap"):
        swap = 2 * math.ceil(case.figure("swap_space") or 4)
        yield _fix(Loss.NOTHING, f"--swap-space {swap}", "Doubles the host RAM for preempted requests.")
    else:
        yield from _allocating(case)
        batched = case.count("batched_tokens", 2048)
        if not case.is_chunked and not case.is_multimodal:
            yield _fix(Loss.NOTHING, "--enable-chunked-prefill", "Runs a long prompt in pieces.")
        elif case.is_chunked and batched > 512 and not case.is_multimodal:
            yield _fix(Loss.CONCURRENCY, f"--max-num-batched-tokens {batched // 2}", "Halves the largest step.")
    yield from _fewer_requests(case, "less memory in a step")


def _free(case: Case) -> Fixes:
    free, total = case.figure("free_gib"), case.total_gib
    if free is None or not total or total - free > 1:
        yield _fix(Loss.NOTHING, "", _STOP_OTHERS)
    if (
        free is not None
        and total
        and free > max(1, case.weights_gib or 0)
        and (share := int(100 * (free - 0.2) / total))
    ):
        effect = f"Asks for {share * total / 100:.1f} GiB, which must hold the weights and the cache."
        yield _fix(Loss.CONCURRENCY, f"--gpu-memory-utilization {share / 100:g}", effect)


def _disturbed(_: Case) -> Fixes:
    yield _fix(Loss.NOTHING, "", "Start again once nothing else on this GPU is starting or stopping.")


def _state(case: Case) -> Fixes:
    if blocks := case.count("state_blocks"):
        yield _fix(Loss.CONCURRENCY, f"--max-num-seqs {blocks}", f"Runs {blocks} requests at once.")
    if case.utilization < _ROOMY_SHARE and not case.takes_what_is_free:
        yield _fix(Loss.CONCURRENCY, f"--gpu-memory-utilization {_ROOMY_SHARE}", "Makes room for more blocks.")


def _killed(case: Case) -> Fixes:
    if case.on_cpu:
        yield _fix(Loss.CONCURRENCY, "", "Lower VLLM_CPU_KVCACHE_SPACE, the GiB of RAM that the cache takes.")
    elif (case.is_v0 or case.figure("swap_gib")) and case.figure("swap_space") != 0:
        gib = case.figure("swap_gib") or (case.figure("swap_space") or 4) * case.tensor
        yield _fix(Loss.NOTHING, "--swap-space 0", f"Frees the {gib:g} GiB of RAM kept for preempted requests.")
    if offloaded := case.figure("cpu_offload_gb"):
        yield _fix(Loss.HARDWARE, "", f"Lower --cpu-offload-gb, which keeps {offloaded:g} GiB a GPU in RAM.")


def _heads(case: Case) -> Fixes:
    asked = case.tensor
    sizes = [size for size in range(1, min(asked, 1024)) if case.divides_heads(size)] or [1]
    whole = max(size for size in sizes if asked % size == 0)
    flags = f"--tensor-parallel-size {whole} --pipeline-parallel-size {asked // whole * case.pipeline}"
    yield _fix(Loss.NOTHING, flags, f"Uses all {asked * case.pipeline} GPUs, by giving each some of the layers.")
    idle = (asked - sizes[-1]) * case.pipeline
    yield _fix(Loss.CONCURRENCY, f"--tensor-parallel-size {sizes[-1]}", f"Leaves {idle} of the GPUs idle.")


def _over_limit(case: Case) -> Fixes:
    if limit := case.count("model_limit"):
        yield _fix(Loss.NOTHING, f"--max-model-len {limit}", "Serves all the context that the model was made for.")
    yield _fix(Loss.EXACTNESS, "", "If the model's card gives RoPE scaling for a longer context, add it to the config.")
    if case.may_have((0, 5, 4)):
        effect = "Lifts the check. Past its own limit, the model's output is poor, and it may crash."
        yield Fix(Loss.EXACTNESS, [], effect, environment={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})


def _too_long(case: Case) -> Fixes:
    most = case.described.spec.max_context if case.described else None
    wanted = most or 2 ** math.ceil(math.log2(max(requested_tokens(case), case.context + 1)))
    longer = min(wanted, case.capacity or wanted)
    if longer >= max(requested_tokens(case), case.context + 1):
        doubts = [name for name, known in (("model", most), ("cache", case.capacity)) if not known]
        effect = "Admits the request" + (f", as far as the {' and the '.join(doubts)} allow it." if doubts else ".")
        yield _fix(Loss.NOTHING, f"--max-model-len {longer}", effect)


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
    "shm_too_small": lambda _: iter(()),
}
