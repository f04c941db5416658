"""The ways to move memory within vLLM's budget. Each yields its fixes, or none where the log shows it cannot help."""

import math
from collections.abc import Iterator

from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss
from tonnage.planner.hardware.gpus import MAX_GPUS

Fixes = Iterator[Fix]

# Above the first, CUDA graphs that the budget does not count may not fit. Above the second, nothing else does.
SAFE_UTILIZATION, _MAX_UTILIZATION = 0.95, 0.98
_IMAGES_FRACTION = 0.75  # of a V0 profiling run on dummy images: what is counted on to shrink with their number
WEIGHTS_FRACTION = 0.8  # of a GPU: the most that leaves the profiling run and a cache some room


def fix_of(loss: Loss, flags: str, effect: str) -> Fix:
    return Fix(loss, flags.split(), effect)


def guess_of(loss: Loss, flags: str, effect: str) -> Fix:
    """A fix that the log's figures neither prove nor rule out."""
    return Fix(loss, flags.split(), effect, doubtful=True)


def _with_capacity(case: Case, loss: Loss, flags: str, effect: str, tokens: int | None) -> Fixes:
    """A fix after which the cache holds `tokens`. The context is cut to that, so that the server does start."""
    if tokens is None:
        yield guess_of(loss, flags, effect)
    elif not case.context:
        if tokens:
            yield fix_of(loss, flags, f"{effect} The cache holds about {tokens:,} tokens.")
    elif tokens >= case.context and not case.token_gib and not case.capacity:
        yield fix_of(loss, flags, f"{effect} The cache then holds the full context.")
    elif tokens >= case.context:
        requests = f" ({tokens // case.context} requests of it at once)" if tokens >= 2 * case.context else ""
        yield fix_of(loss, flags, f"{effect} The cache holds about {tokens:,} tokens: the full context{requests}.")
    elif tokens > max(case.capacity, 255):
        yield _with_context_cut(case, flags, effect, tokens)


def _with_context_cut(case: Case, flags: str, effect: str, tokens: int) -> Fix:
    flags = f"{flags} {shorter_flags(case, tokens)}".strip()
    return fix_of(Loss.CONTEXT, flags, f"{effect} The context is cut to what then fits.")


def shorter_flags(case: Case, tokens: int) -> str:
    """At 32K or less, V0 would stop chunking by itself, and its profiling run would grow."""
    cliff = case.is_v0 and case.is_chunked and tokens <= 32768 < case.context and not case.is_on("chunked")
    return f"--max-model-len {tokens}" + (" --enable-chunked-prefill" if cliff else "")


def raise_utilization(case: Case) -> Fixes:
    fraction, total = case.utilization, case.least_total_gib
    if case.takes_what_is_free:
        if max(case.tried_utilizations) < 1:  # it keeps at least 1 GiB free
            holds = case.tokens_with((1 - fraction) * total - 1) if total else None
            effect = "Leave out the utilization flag: this version then takes all that is free."
            yield from _with_capacity(case, Loss.NOTHING, "", effect, holds)
        return
    fractions = [
        percent / 100 for percent in range(1, 101) if max(case.tried_utilizations) < percent / 100 <= _MAX_UTILIZATION
    ]
    if not fractions:
        return

    def tokens(larger: float) -> int | None:
        return case.tokens_with((larger - fraction) * total) if total else None

    enough = (larger for larger in fractions if case.context and (tokens(larger) or 0) >= case.context)
    chosen = next(enough, SAFE_UTILIZATION if SAFE_UTILIZATION in fractions else _MAX_UTILIZATION)
    if tokens(chosen) == 0:
        chosen = _MAX_UTILIZATION
    eager = chosen > SAFE_UTILIZATION and not case.is_on("enforce_eager") and not case.has("graphs_counted")
    flags = f"--gpu-memory-utilization {chosen:g}" + (" --enforce-eager" if eager else "")
    effect = f"Up from {fraction:g}{'' if case.given_utilization else ' (the default)'}"
    effect += ", which leaves no room for CUDA graphs, so decoding is slower." if eager else "."
    yield from _with_capacity(case, Loss.SPEED if eager else Loss.NOTHING, flags, effect, tokens(chosen))


def lower_utilization(case: Case) -> Fixes:
    """Memory outside the cache is what ran out."""
    total, fraction = case.total_gib, min(*case.tried_utilizations, SAFE_UTILIZATION)
    wanted_gib = max(2, 1.5 * (case.figure("tried_gib") or 0))
    if case.kind == "oom_allocating_kv":
        wanted_gib += case.others_gib
    lower = round(fraction - max(0.05, math.ceil(100 * wanted_gib / total) / 100 if total else 0), 2)
    tokens = case.tokens_with((lower - case.utilization) * total) if total else None
    if lower <= 0 or tokens == 0 or (total and lower * total < (case.weights_gib or 0)):
        return
    flags = f"--gpu-memory-utilization {lower:g}"
    effect = f"Down from {case.utilization:g}: a smaller cache leaves room for the rest."
    if tokens is not None and tokens < case.context:
        yield _with_context_cut(case, flags, effect, tokens)
    else:
        yield fix_of(Loss.CONCURRENCY, flags, effect + (f" It holds about {tokens:,} tokens." if tokens else ""))


def profile_could_suffice(case: Case) -> bool:
    """Whether the profiling run may have taken as much as is lacking."""
    return case.profile_gib is None or case.profile_gib > max(0.5, case.least_shortfall_gib)


def smaller_profile(case: Case) -> Fixes:
    activations, batched, can_suffice = case.profile_gib, case.int_figure("batched_tokens"), profile_could_suffice(case)
    unproven = fix_of if case.is_oom else guess_of
    if not case.is_chunked and not case.is_multimodal and not 0 < case.context <= 4096:
        effect = "Profiles 2,048 tokens at a time, not the whole context."
        flags = "--enable-chunked-prefill --max-num-batched-tokens 2048"
        if case.kind == "oom_profiling":
            yield fix_of(Loss.NOTHING, flags, effect)
        else:  # the sampler's part of the peak stays
            freed = activations and case.context and min(activations * (1 - 2048 / case.context), activations - 1.3)
            if freed or can_suffice:
                tokens = case.tokens_with(max(0, freed)) if freed else None
                yield from _with_capacity(case, Loss.NOTHING, flags, effect, tokens)
    elif case.is_chunked and batched > 2048 and not case.is_multimodal and can_suffice:
        effect = f"Profiles 2,048 tokens, not {batched:,}. Long prompts take more steps."
        yield unproven(Loss.CONCURRENCY, "--max-num-batched-tokens 2048", effect)
    if case.sequences > 16 and can_suffice:
        what = "images" if case.is_multimodal and case.is_v0 else "requests"
        fewer = 16 if what == "images" or case.sequences <= 64 else 64
        effect = f"Profiles {fewer} dummy {what}, not {case.sequences}, and runs {fewer} requests at once."
        if what == "images" and activations and case.is_cache_too_small:  # the run grows with the images
            tokens = case.tokens_with(_IMAGES_FRACTION * activations * (1 - fewer / case.sequences))
            yield from _with_capacity(case, Loss.CONCURRENCY, f"--max-num-seqs {fewer}", effect, tokens)
        else:
            yield unproven(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", effect)
    elif case.sequences > 16 and case.graphs_to_blame_gib:
        yield guess_of(Loss.CONCURRENCY, "--max-num-seqs 16", "Captures graphs for 16 requests, and runs 16 at once.")
    if case.is_multimodal and not case.is_v0 and can_suffice:
        limits = '{"image":1,"video":0}' if case.surely_has((0, 8, 5)) else "image=1,video=0"
        yield unproven(
            Loss.CONCURRENCY, f"--limit-mm-per-prompt {limits}", "Profiles one image and no video, and takes no more."
        )
    if case.has("graphs_counted") and not case.is_on("enforce_eager") and (graphs := case.figure("graphs_gib")):
        effect = "Gives the cache the memory of the CUDA graphs; decoding is slower."
        yield from _with_capacity(case, Loss.SPEED, "--enforce-eager", effect, case.tokens_with(graphs))


def fewer_requests(case: Case, what: str) -> Fixes:
    if fewer := case.sequences // 4:
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", f"Runs {fewer} requests at once, which takes {what}.")


def more_gpus(case: Case) -> Fixes:
    """The fewest that are enough; and the user's spare ones, if they help but are too few."""
    if not case.knows_layout:
        yield guess_of(Loss.HARDWARE, "", f"Use more GPUs than the {case.ranks} or more that it ran on.")
        return
    spare = (case.gpu_count or 0) // case.ranks
    factors = sorted({factor for factor in (2, 4, 8, 16, 32, spare) if 2 <= factor <= MAX_GPUS // case.ranks})
    tried = ((factor, fix) for factor in factors for fix in _with_gpus(case, factor, owned=factor <= spare))
    partial: list[Fix] = []
    for factor, fix in tried:
        if "--max-model-len" not in fix.flags:
            yield from partial
            yield fix
            return
        partial = [fix] if factor <= spare else partial
    yield from partial


def _with_gpus(case: Case, factor: int, *, owned: bool) -> Fixes:
    """The fix that multiplies the GPUs by `factor`, unless the figures show that it does not help."""
    weights, total = case.weights_gib, case.total_gib
    by_tensor = case.divides_heads(factor * case.tensor) and factor * case.tensor <= 8
    flags = (
        f"--tensor-parallel-size {factor * case.tensor}"
        if by_tensor
        else f"--pipeline-parallel-size {factor * case.pipeline}"
    )
    effect = f"{'Uses' if owned else 'Needs'} {factor * case.ranks} GPUs, and divides the weights among them."
    loss = Loss.NOTHING if owned else Loss.HARDWARE
    if case.kind == "oom_loading_weights" or (case.is_cache_too_small and case.engine == "sglang"):
        if not (weights and total):
            yield guess_of(loss, flags, effect)
        elif weights / factor <= WEIGHTS_FRACTION * total:
            yield fix_of(loss, flags, effect)
    elif not case.is_cache_too_small:
        yield fix_of(loss, flags, effect)
    else:
        tokens = case.tokens_with(weights * (1 - 1 / factor) - 1) if weights else None  # NCCL takes about 1 GiB
        cache_shards = factor
        if by_tensor and (case.is_latent or case.kv_heads):  # a GPU holds at least one whole KV head
            cache_shards = max(1, min(factor, (case.kv_heads or 1) // case.tensor))
        yield from _with_capacity(case, loss, flags, effect, tokens and tokens * cache_shards)


def smaller_weights(case: Case, short_gib: float | None) -> Fixes:
    weights = case.weights_gib
    if short_gib is not None and short_gib > 0 and weights and short_gib + 0.5 < 0.8 * weights:
        gib = math.ceil(short_gib + 0.5 + (case.figure("cpu_offload_gb") or 0))
        effect = f"Keeps {gib} GiB of weights in host RAM and copies them in for each token, which is far slower."
        if not case.has("other_device") and not (case.gpu and case.gpu.unified):
            yield fix_of(Loss.SPEED, f"--cpu-offload-gb {gib}", effect)
    yield from quantized_weights(case)


def quantized_weights(case: Case) -> Fixes:
    weights, total = case.weights_gib, case.total_gib
    lacks_fp8 = case.has("other_device") or (case.gpu and not case.gpu.has_bf16)
    if not case.is_fp32 and (case.is_quantized or lacks_fp8):
        return
    flags = "--dtype half" if case.is_fp32 else "--quantization fp8"
    effect = "Halves the weights, and changes results slightly."
    # Embeddings and norms stay as they are, so count on 0.4 of the weights, not half.
    if case.is_cache_too_small and case.engine != "sglang":
        tokens = case.tokens_with(0.4 * weights) if weights else None
        yield from _with_capacity(case, Loss.EXACTNESS, flags, effect, tokens)
    elif case.kind not in ("oom_loading_weights", "no_memory_for_cache_blocks"):
        yield fix_of(Loss.EXACTNESS, flags, effect)
    elif not (weights and total):
        yield guess_of(Loss.EXACTNESS, flags, effect)
    elif 0.6 * weights < 0.9 * (total - case.others_gib):
        yield fix_of(Loss.EXACTNESS, flags, effect)


def narrow_kv_type(case: Case) -> str | None:
    """This version's name for an 8-bit cache, if the model can have one and has none yet."""
    if case.has_narrow_kv or case.on_cpu or case.has("other_device"):
        return None
    if case.is_latent and not case.surely_has((0, 11)):
        return None
    return "fp8" if case.surely_has((0, 4, 1)) else "fp8_e5m2"


def narrower_cache(case: Case) -> Fixes:
    if name := narrow_kv_type(case):
        doubled = case.tokens_with(case.kv_gib or 0) or 2 * case.capacity or None
        effect = "Halves the cache of a token, and changes results slightly."
        yield from _with_capacity(case, Loss.EXACTNESS, f"--kv-cache-dtype {name}", effect, doubled)


def stop_others(case: Case) -> Fix:
    lister = "" if case.has("amd") or case.has("other_device") else " (nvidia-smi lists them)"
    return fix_of(Loss.NOTHING, "", f"Stop the other processes on this GPU{lister}, or choose another GPU.")


def free_wasted_memory(case: Case) -> Fixes:
    if case.others_gib:
        yield stop_others(case)
    unallocated, tried = case.figure("unallocated_gib") or 0, case.figure("tried_gib") or 0
    if unallocated >= max(1, tried):  # PyTorch prints its hint about fragmentation every time, but this is rare
        effect = f"PyTorch holds {unallocated:.1f} GiB in pieces too small to use; this lets it join them."
        yield Fix(Loss.NOTHING, [], effect, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
