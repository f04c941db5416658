"""Fixes for SGLang, TGI and llama.cpp, and those that are the same for every engine."""

from collections.abc import Iterator

from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss

Advice = Iterator[tuple[Loss, str, str]]  # the loss, the flags and the effect


def other_fixes(case: Case, engine: str) -> Iterator[Fix]:
    own = {"sglang": _sglang, "tgi": _tgi, "llama.cpp": _llama_cpp}.get(engine)
    for loss, flags, effect in (*(own(case) if own else ()), *_for_any(case)):
        yield Fix(loss, flags.split(), effect, engine)


def _for_any(case: Case) -> Advice:
    if case.kind == "host_oom_killed":
        yield Loss.HARDWARE, "", "Give it more RAM: docker run --memory, the pod's limit, or memory= in .wslconfig."
        yield Loss.EXACTNESS, "", "Use a smaller model, or a quantized copy in safetensors files."
    elif case.kind == "shm_too_small":
        yield Loss.NOTHING, "", "In Docker, add --ipc=host or --shm-size=16g to `docker run`."
        yield Loss.NOTHING, "", "In Kubernetes, mount an emptyDir with medium Memory at /dev/shm."
    elif case.kind == "prompt_too_long":
        if (room := case.context - case.count("prompt")) > 0 and 0 < case.count("prompt") < case.requested_tokens:
            yield Loss.CONTEXT, "", f"In the request, ask for at most {room:,} tokens of output."
        yield Loss.CONTEXT, "", "Shorten the prompt."


def _sglang(case: Case) -> Advice:
    """Its fraction covers only the weights and the cache, so it goes up for the cache and down for all else."""
    kind, share = case.kind, case.figure("utilization")
    if kind == "no_memory_for_cache_blocks" and (share or 0) < 0.95:
        larger = min(0.95, (share or 0.88) + 0.05) if (share or 1) > 0.8 else 0.88
        yield Loss.NOTHING, f"--mem-fraction-static {larger:.2f}", "Gives the weights and the cache a larger share."
    if kind in ("no_memory_for_cache_blocks", "oom_loading_weights"):
        flag = (
            f"--tp-size {2 * case.tensor}" if case.divides_heads(2 * case.tensor) else f"--pp-size {2 * case.pipeline}"
        )
        yield Loss.HARDWARE, flag, f"Needs {2 * case.tensor * case.pipeline} GPUs, and halves the weights on each."
        if not case.is_quantized:
            yield Loss.EXACTNESS, "--quantization fp8", "Halves the weights, and changes results slightly."
    elif case.is_oom:
        if not case.has("workspace"):
            smaller = max(0.1, (share or 0.85) - 0.1)
            yield Loss.CONCURRENCY, f"--mem-fraction-static {smaller:.2f}", "A smaller cache leaves room for the rest."
        if kind == "oom_cuda_graphs":
            yield Loss.CONCURRENCY, "--cuda-graph-max-bs 16", "Captures fewer and smaller graphs."
            yield Loss.SPEED, "--disable-cuda-graph", "Captures no graphs; decoding is slower."
        elif kind == "oom_at_runtime":
            chunk = max(256, case.count("batched_tokens", 4096) // 2)
            yield Loss.CONCURRENCY, f"--chunked-prefill-size {chunk}", "Runs long prompts in smaller pieces."
    elif kind == "max_len_over_model_limit" and (limit := case.count("model_limit")):
        yield Loss.NOTHING, f"--context-length {limit}", "Serves all that the model was made for."


def _tgi(case: Case) -> Advice:
    if case.kind == "oom_loading_weights":
        yield Loss.HARDWARE, "--num-shard 2", "Needs 2 GPUs, and halves the weights on each."
    elif case.is_oom:
        tokens = max(1, case.count("batched_tokens", 4096) // 2)
        flags = f"--max-batch-prefill-tokens {tokens} --max-input-tokens {tokens}"
        yield Loss.CONTEXT, flags, "Halves the batch that it warms up with, and limits a prompt to that."
        if total := case.count("batch_total_tokens"):
            yield Loss.CONCURRENCY, f"--max-batch-total-tokens {total // 2}", "Halves the cache."


def _llama_cpp(case: Case) -> Advice:
    if case.is_oom:
        yield Loss.SPEED, "", "Lower --n-gpu-layers, which leaves some layers on the CPU."
    if case.kind == "oom_profiling":
        yield Loss.CONCURRENCY, "--ubatch-size 128", "Shrinks the compute buffers."
    if case.kind == "oom_allocating_kv":
        yield Loss.EXACTNESS, "--cache-type-k q8_0", "Shrinks the cache by a quarter, and changes results slightly."
        yield Loss.CONTEXT, "--ctx-size 4096", "The cache shrinks with the context."
