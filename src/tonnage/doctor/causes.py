"""The explanation of each kind of failure, in plain words and with its numbers."""

from collections.abc import Callable, Iterator

from tonnage.core.sizes import GIB, KIB
from tonnage.doctor.case import Case

Sentences = Iterator[str]

_USUAL_GPUS = ((16, 14.6), (24, 23.5), (48, 44.4), (80, 79.1), (141, 139.8))  # on the box, and in CUDA's GiB


def explain(case: Case) -> tuple[str, str]:
    """A title, and a paragraph."""
    title, sentences = _CAUSES[case.kind]
    return title, " ".join(sentences(case))


def budget(case: Case) -> dict[str, float]:
    """Every version's budget is the same sum; they differ in what falls under the part that no line states."""
    weights, kv, total = case.weights_gib, case.kv_gib, case.total_gib
    if not case.is_cache_too_small or not weights or kv is None:
        return {}
    parts = {
        "weights": weights,
        "activations of the profiling run": case.activations_gib,
        "outside PyTorch": case.figure("non_torch_gib"),
        "CUDA graphs": case.figure("graphs_gib"),
    }
    rest = case.unstated_gib(total) if total else None
    if rest is not None and rest > 0 and not case.activations_gib:
        parts["profiling run, runtime" + (", other processes" if _charges_neighbours(case) else "")] = rest
    parts["left for the KV cache"] = kv
    if total and rest is not None and rest > -0.1:
        parts[f"not used, at a utilization of {case.utilization:g}"] = total * (1 - case.utilization)
    return {label: round(gib, 2) for label, gib in parts.items() if gib is not None}


def _charges_neighbours(case: Case) -> bool:
    """The earliest V0 and the earliest V1 count all use of the GPU against their own share."""
    return not case.may_have((0, 4, 1)) or (not case.is_v0 and not case.may_have((0, 9, 1)))


def _context(case: Case) -> Sentences:
    need = f"{case.context:,} tokens" if case.context else "the full context"
    holds = (
        f"holds {'only' if case.int_figure('kv_tokens') else 'about'} {case.capacity:,}"
        if case.capacity
        else "is smaller"
    )
    yield f"vLLM starts only if one request of {need} fits in its KV cache, and the cache {holds}."
    if case.token_gib and case.context_gib and case.kv_gib is not None:
        yield (
            f"At {case.token_gib * GIB / KIB:,.0f} KiB a token, it needs {case.context_gib:.2f} GiB and "
            f"has {case.kv_gib:.2f} GiB."
        )
    yield from _leftover(case)


def _no_blocks(case: Case) -> Sentences:
    if case.engine == "sglang":
        yield "The weights fill the share of the GPU that --mem-fraction-static gives to weights and cache together."
        return
    if case.on_cpu:
        yield "The weights and the runtime take all of vLLM's share of the RAM, which --gpu-memory-utilization sets."
        return
    if case.graphs_to_blame_gib:
        yield from _leftover(case)
        return
    if case.has("extensible"):
        yield "The weights, the CUDA graphs and the warm-up take all the memory that vLLM may use."
        return
    short = f": {-case.kv_gib:.2f} GiB too much" if case.kv_gib and case.kv_gib < 0 else ""
    yield f"The weights and the profiling run take all of vLLM's share of the GPU{short}."
    yield from _leftover(case)


def _leftover(case: Case) -> Sentences:
    if case.on_cpu:
        yield "On a CPU, VLLM_CPU_KVCACHE_SPACE sets the cache's size."
        return
    if case.figure("kv_cache_memory_bytes"):
        yield "--kv-cache-memory-bytes set that size."
        return
    if graphs := case.graphs_to_blame_gib:
        yield f"vLLM set aside {graphs:.2f} GiB for CUDA graphs, by its own estimate; they usually take 2 GiB or less."
        yield "That, and not the weights, is what left too little for the cache."
        return
    batch = "a dummy batch"
    if case.is_multimodal:
        batch += " of images"
    elif case.is_v0 and not case.is_chunked and case.context:
        batch = f"a dummy prompt of {case.context:,} tokens in one piece"
    yield f"The cache gets only what is left after the weights and a profiling run on {batch}."
    if case.activations_gib:
        yield f"That run took {case.activations_gib:.2f} GiB."
    elif case.weights_gib and case.kv_gib is not None and case.total_gib:
        if (rest := case.unstated_gib(case.total_gib)) > 0:
            yield f"About {_roughly(rest)} went to that run and the runtime, not to the model or its cache."
    elif case.weights_gib and case.kv_gib is not None:
        rests = [(size, rest) for size, gib in _USUAL_GPUS if (rest := case.unstated_gib(gib)) > 0][:2]
        if guesses := " or ".join(f"{_roughly(rest)} on a GPU of {size} GB" for size, rest in rests):
            yield f"That run and the runtime took about {guesses}; --gpu NAME tells which."
    if _charges_neighbours(case):
        yield "This version also counts other processes' use of the GPU against its own share."


def _free(case: Case) -> Sentences:
    free, total = case.figure("free_gib"), case.total_gib
    if (cache := case.figure("cache_gib")) and free is not None:
        yield f"The KV cache was to take {cache:.2f} GiB of RAM, and only {free:.2f} GiB was free beside the weights."
        return
    whole = "all the RAM of a NUMA node" if case.on_cpu else "the whole GPU"
    yield f"vLLM reads its utilization as a share of {whole}, not of what is free."
    if free is not None and total:
        holder = "Other processes hold" if total - free > 1 or case.on_cpu else "The CUDA context and the driver hold"
        yield f"{case.utilization:g} of {total:.2f} GiB is {case.utilization * total:.2f} GiB."
        yield f"{holder} {total - free:.2f} GiB, so only {free:.2f} GiB is free."


def _out_of_memory(why: str) -> Callable[[Case], Sentences]:
    def sentences(case: Case) -> Sentences:
        tried, free, total = case.figure("tried_gib"), case.figure("free_gib"), case.figure("total_gpu_gib")
        if case.has("swap"):
            yield "Preempted requests filled the swap space in host RAM."
        elif case.has("workspace"):
            yield "A batch needed more than the attention kernels' fixed workspace."
        elif case.has("phase_unknown"):
            yield "The paste does not show when it happened, so this takes it that the server was running."
        else:
            yield why
        if tried and free is not None and total:
            yield f"PyTorch asked for {_size(tried)} when {_size(free)} of {total:.2f} GiB was free."
        if case.kind == "oom_loading_weights" and case.weights_gib:
            yield f"The weights take about {case.weights_gib:.1f} GiB on each GPU."
        if case.others_gib:
            yield f"About {case.others_gib:.1f} GiB was held by other processes."

    return sentences


def _roughly(gib: float) -> str:
    return f"{gib:.1f} GiB" if gib < 10 else f"{gib:.0f} GiB"


def _size(gib: float) -> str:
    return f"{gib:.2f} GiB" if gib >= 1 else f"{gib * 1024:.0f} MiB"


def _disturbed(case: Case) -> Sentences:
    yield "vLLM measures its own use by the fall in free memory, and another process freed some in the meantime."
    if (before := case.figure("free_before_gib")) and (after := case.figure("free_gib")):
        yield f"{before:.2f} GiB was free before, and {after:.2f} GiB after."


def _state(case: Case) -> Sentences:
    yield (
        f"Each running request of this model holds one block of recurrent state. There is room for "
        f"{case.int_figure('state_blocks'):,}, and vLLM wants to capture graphs for {case.sequences:,}."
    )


def _killed(case: Case) -> Sentences:
    host, swap, needed = case.figure("host_gib"), case.figure("swap_gib"), case.figure("needed_gib")
    if swap and host:
        yield f"vLLM reserves {swap:.1f} GiB of the host's {host:.1f} GiB as swap space."
    if needed and host:
        yield f"The model needs {needed:.1f} GiB of RAM, and {host:.1f} GiB is available."
    elif case.has("ray"):
        yield "Ray ended a worker because the machine's RAM was nearly full."
    elif not case.has("swap"):
        yield "The process was killed, or refused memory, by the system. That usually means that the machine or the"
        yield "container ran out of RAM; `dmesg` or the container's status can confirm it."
    yield "It is not the GPU's memory, so flags for that do not help."


def _heads(case: Case) -> Sentences:
    yield f"Each GPU takes equally many attention heads, and {case.int_figure('heads')} do not divide by {case.tensor}."


def _over_limit(case: Case) -> Sentences:
    limit = f"{case.int_figure('model_limit'):,}" if case.int_figure("model_limit") else "fewer"
    yield f"The engine was asked for {case.context:,} tokens, and the model's config allows {limit}."
    yield "Memory plays no part."


def _too_long(case: Case) -> Sentences:
    prompt, requested = case.int_figure("prompt"), case.requested_tokens
    of_prompt = f", {prompt:,} of them the prompt" if 0 < prompt < requested else ""
    asked = f"A request needed at least {requested:,} tokens{of_prompt}" if requested else "A request was too long"
    limit = f"is {case.context:,}" if case.context else "is not in the log"
    yield f"{asked}; the server's limit for prompt and output together {limit}."
    if case.has("pool_limit"):
        yield "That limit is the context or what the KV cache holds, whichever is less."
    yield "The server itself is unharmed."


def _preempted(case: Case) -> Sentences:
    if usage := case.figure("cache_usage"):
        yield (
            f"The KV cache was {usage:g}% full, with {case.int_figure('running'):,} requests running and "
            f"{case.int_figure('waiting'):,} waiting."
        )
    yield "When the running requests outgrow the cache, some are put back in the queue and computed again later."
    yield "Nothing fails, but that work is lost, and replies stall."


def _shm(_: Case) -> Sentences:
    yield "Workers exchange data through /dev/shm, which ran out of room. A container has 64 MB of it by default."


_CAUSES: dict[str, tuple[str, Callable[[Case], Sentences]]] = {
    "context_exceeds_kv": ("the context does not fit in the KV cache", _context),
    "no_memory_for_cache_blocks": ("no memory is left for the KV cache", _no_blocks),
    "free_memory_below_utilization": ("less memory is free than vLLM asks for", _free),
    "oom_loading_weights": (
        "the weights do not fit on the GPU",
        _out_of_memory("No cache exists yet, so neither the context nor the utilization plays a part."),
    ),
    "oom_profiling": (
        "the profiling run ran out of GPU memory",
        _out_of_memory("The weights fit, but not with the dummy batch that is run before the cache is sized."),
    ),
    "oom_allocating_kv": (
        "the KV cache was sized larger than what is free",
        _out_of_memory("The cache's size came from a budget that left out something else on the GPU."),
    ),
    "oom_cuda_graphs": (
        "capturing CUDA graphs ran out of GPU memory",
        _out_of_memory("Graphs are captured after the cache has taken its share, and need more than it left."),
    ),
    "oom_sampler_warmup": (
        "warming up the sampler ran out of GPU memory",
        _out_of_memory("It sorts the vocabulary for as many requests as may run, after the cache has taken its share."),
    ),
    "oom_at_runtime": (
        "a step ran out of memory",
        _out_of_memory("A real batch needed more working memory than the cache had left for it."),
    ),
    "profiling_disturbed": ("another process disturbed the profiling run", _disturbed),
    "max_num_seqs_exceeds_state": ("more requests may run than there is state for", _state),
    "host_oom_killed": ("the host ran out of RAM", _killed),
    "tp_heads_not_divisible": ("the tensor-parallel size does not divide the heads", _heads),
    "max_len_over_model_limit": ("the context is longer than the model's own", _over_limit),
    "prompt_too_long": ("a request was longer than the context", _too_long),
    "requests_preempted": ("the KV cache is too small for the load", _preempted),
    "shm_too_small": ("shared memory is too small", _shm),
}
