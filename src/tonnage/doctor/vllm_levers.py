"""The ways to move memory within vLLM's budget. Each yields its fixes, or none where the log shows it cannot help."""

import math
from collections.abc import Iterator

from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss

Fixes = Iterator[Fix]

# Above the first share, CUDA graphs that the budget does not count may not fit. Above the second, nothing else does.
ROOMY_SHARE, _MOST_SHARE = 0.95, 0.98
WEIGHTS_SHARE = 0.8  # of a GPU: the most that leaves the profiling run and a cache some room
STOP_OTHERS = "Stop the other processes on this GPU (nvidia-smi lists them), or choose another GPU."


def fix_of(loss: Loss, flags: str, effect: str) -> Fix:
    return Fix(loss, flags.split(), effect)


def _with_capacity(case: Case, loss: Loss, flags: str, effect: str, tokens: int | None) -> Fixes:
    """A fix after which the cache holds `tokens`. The context is cut to that, so that the server does start."""
    if tokens is None:
        yield fix_of(loss, flags, f"{effect} It may not be enough alone.")
    elif not case.context:
        if tokens:
            yield fix_of(loss, flags, f"{effect} The cache holds about {tokens:,} tokens.")
    elif tokens >= case.context:
        requests = f" ({tokens // case.context} requests of it at once)" if tokens >= 2 * case.context else ""
        yield fix_of(loss, flags, f"{effect} The cache holds about {tokens:,} tokens: the full context{requests}.")
    elif tokens > max(case.capacity, 255):
        yield _with_context_cut(case, flags, effect, tokens)


def _with_context_cut(case: Case, flags: str, effect: str, tokens: int) -> Fix:
    flags = f"{flags} {shorter_flags(case, tokens)}"
    return fix_of(Loss.CONTEXT, flags, f"{effect} The context is cut to what then fits.")


def shorter_flags(case: Case, tokens: int) -> str:
    """At 32K or less, V0 would stop chunking by itself, and its profiling run would grow."""
    cliff = case.is_v0 and case.is_chunked and tokens <= 32768 < case.context and not case.is_on("chunked")
    return f"--max-model-len {tokens}" + (" --enable-chunked-prefill" if cliff else "")


def larger_share(case: Case) -> Fixes:
    share, total = case.utilization, case.least_total_gib
    if case.takes_what_is_free:
        if share < 1:
            yield fix_of(Loss.NOTHING, "", "Leave out the utilization flag: this version then takes all that is free.")
        return
    shares = [percent / 100 for percent in range(round(share * 100) + 1, round(_MOST_SHARE * 100) + 1)]
    if not shares:
        return

    def tokens(larger: float) -> int | None:
        return case.tokens_with((larger - share) * total) if total else None

    enough = (larger for larger in shares if case.context and (tokens(larger) or 0) >= case.context)
    chosen = next(enough, ROOMY_SHARE if share < ROOMY_SHARE else _MOST_SHARE)
    if tokens(chosen) == 0:
        chosen = _MOST_SHARE
    eager = chosen > ROOMY_SHARE and not case.is_on("enforce_eager") and not case.has("graphs_counted")
    flags = f"--gpu-memory-utilization {chosen:g}" + (" --enforce-eager" if eager else "")
    effect = f"Up from {share:g}{'' if case.figure('utilization') else ' (the default)'}"
    effect += ", which leaves no room for CUDA graphs, so decoding is slower." if eager else "."
    yield from _with_capacity(case, Loss.SPEED if eager else Loss.NOTHING, flags, effect, tokens(chosen))


def smaller_share(case: Case) -> Fixes:
    """Memory outside the cache is what ran out."""
    total, share = case.total_gib, min(case.utilization, ROOMY_SHARE)
    wanted_gib = max(2, 1.5 * (case.figure("tried_gib") or 0))
    if case.kind == "oom_allocating_kv":
        wanted_gib += case.others_gib
    lower = round(share - max(0.05, math.ceil(100 * wanted_gib / total) / 100 if total else 0), 2)
    tokens = case.tokens_with((lower - case.utilization) * total) if total else None
    if lower <= 0 or tokens == 0 or (total and lower * total < (case.weights_gib or 0)):
        return
    flags = f"--gpu-memory-utilization {lower:g}"
    effect = f"Down from {case.utilization:g}: a smaller cache leaves room for the rest."
    if tokens is not None and tokens < case.context:
        yield _with_context_cut(case, flags, effect, tokens)
    else:
        yield fix_of(Loss.CONCURRENCY, flags, effect + (f" It holds about {tokens:,} tokens." if tokens else ""))


def smaller_profile(case: Case) -> Fixes:
    activations, batched = case.profile_gib, case.count("batched_tokens")
    can_suffice = activations is None or activations > max(0.5, case.shortfall_gib or 0)
    if not case.is_chunked and not case.is_multimodal and not 0 < case.context <= 4096:
        effect = "Profiles 2,048 tokens at a time, not the whole context."
        flags = "--enable-chunked-prefill --max-num-batched-tokens 2048"
        if case.kind == "oom_profiling":
            yield fix_of(Loss.NOTHING, flags, effect)
        else:  # the sampler's part of the peak stays
            freed = activations and case.context and min(activations * (1 - 2048 / case.context), activations - 1.3)
            yield from _with_capacity(
                case, Loss.NOTHING, flags, effect, case.tokens_with(max(0, freed)) if freed else None
            )
    elif case.is_chunked and batched > 2048 and not case.is_multimodal and can_suffice:
        effect = f"Profiles 2,048 tokens, not {batched:,}. Long prompts take more steps."
        yield fix_of(Loss.CONCURRENCY, "--max-num-batched-tokens 2048", effect)
    if case.sequences > 16 and can_suffice:
        what = "images" if case.is_multimodal and case.is_v0 else "requests"
        fewer = 16 if what == "images" or case.sequences <= 64 else 64
        effect = f"Profiles {fewer} dummy {what}, not {case.sequences}, and runs {fewer} requests at once."
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", f"{effect} What it frees shows only in a new start.")
    if case.is_multimodal and not case.is_v0:
        limits = '{"image":1,"video":0}' if case.surely_has((0, 8, 5)) else "image=1,video=0"
        yield fix_of(
            Loss.CONCURRENCY, f"--limit-mm-per-prompt {limits}", "Profiles one image and no video, and takes no more."
        )
    if case.has("graphs_counted") and not case.is_on("enforce_eager") and (graphs := case.figure("graphs_gib")):
        effect = "Gives the cache the memory of the CUDA graphs; decoding is slower."
        yield from _with_capacity(case, Loss.SPEED, "--enforce-eager", effect, case.tokens_with(graphs))


def fewer_requests(case: Case, what: str) -> Fixes:
    if fewer := case.sequences // 4:
        yield fix_of(Loss.CONCURRENCY, f"--max-num-seqs {fewer}", f"Runs {fewer} requests at once, which takes {what}.")


def more_gpus(case: Case) -> Fixes:
    ranks, weights, total = case.tensor * case.pipeline, case.weights_gib, case.total_gib
    factor = 2
    if case.kind == "oom_loading_weights" and weights and total:
        factor = max(2, 2 ** math.ceil(math.log2(weights / (WEIGHTS_SHARE * total))))
    by_tensor = case.divides_heads(factor * case.tensor) and factor * case.tensor <= 8
    if not by_tensor and (case.gpu_count or 0) // ranks > factor:
        factor = (case.gpu_count or 0) // ranks
    flags = (
        f"--tensor-parallel-size {factor * case.tensor}"
        if by_tensor
        else f"--pipeline-parallel-size {factor * case.pipeline}"
    )
    spare = (case.gpu_count or 0) >= factor * ranks
    effect = f"{'Uses' if spare else 'Needs'} {factor * ranks} GPUs, and divides the weights among them."
    loss = Loss.NOTHING if spare else Loss.HARDWARE
    if case.is_oom:
        yield fix_of(loss, flags, effect)
        return
    tokens = case.tokens_with(weights * (1 - 1 / factor) - 1) if weights else None  # NCCL's buffers take about 1 GiB
    cache_splits = not by_tensor or not (case.is_latent or (case.kv_heads or math.inf) <= case.tensor)
    yield from _with_capacity(case, loss, flags, effect, tokens and tokens * (factor if cache_splits else 1))


def smaller_weights(case: Case, short_gib: float | None) -> Fixes:
    weights = case.weights_gib
    if short_gib is not None and short_gib > 0 and weights and short_gib + 0.5 < 0.8 * weights:
        gib = math.ceil(short_gib + 0.5 + (case.figure("cpu_offload_gb") or 0))
        effect = f"Keeps {gib} GiB of weights in host RAM and copies them in for each token, which is far slower."
        yield fix_of(Loss.SPEED, f"--cpu-offload-gb {gib}", effect)
    lacks_fp8 = case.gpu and case.gpu.capability and case.gpu.capability < (8, 0)
    if not case.is_fp32 and (case.is_quantized or lacks_fp8):
        return
    flags = "--dtype half" if case.is_fp32 else "--quantization fp8"
    effect = "Halves the weights, and changes results slightly."
    if not case.is_oom:  # embeddings and norms stay as they are, so count on 0.4 of the weights, not half
        tokens = case.tokens_with(0.4 * weights) if weights else None
        yield from _with_capacity(case, Loss.EXACTNESS, flags, effect, tokens)
    elif not (weights and case.total_gib) or 0.6 * weights < case.total_gib:
        yield fix_of(Loss.EXACTNESS, flags, effect)


def narrower_cache(case: Case) -> Fixes:
    if case.has_narrow_kv or case.on_cpu or (case.is_latent and not case.surely_has((0, 11))):
        return
    name = "fp8" if case.surely_has((0, 4, 1)) else "fp8_e5m2"
    doubled = case.tokens_with(case.kv_gib or 0) or 2 * case.capacity or None
    effect = "Halves the cache of a token, and changes results slightly."
    yield from _with_capacity(case, Loss.EXACTNESS, f"--kv-cache-dtype {name}", effect, doubled)


def free_wasted_memory(case: Case) -> Fixes:
    if case.others_gib:
        yield fix_of(Loss.NOTHING, "", STOP_OTHERS)
    unallocated, tried = case.figure("unallocated_gib") or 0, case.figure("tried_gib") or 0
    if unallocated >= max(1, tried):  # PyTorch prints its hint about fragmentation every time, but this is rare
        effect = f"PyTorch holds {unallocated:.1f} GiB in pieces too small to use; this lets it join them."
        yield Fix(Loss.NOTHING, [], effect, environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
