"""The doctor's entry point: turns a log into findings, the root cause first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from tonnage.core.terminal import printable
from tonnage.doctor.case import Case
from tonnage.doctor.causes import budget, explain
from tonnage.doctor.findings import Diagnosis, Finding, Fix, Loss
from tonnage.doctor.fixes.other_engines import other_fixes
from tonnage.doctor.fixes.tonnage_commands import tonnage_fixes
from tonnage.doctor.fixes.vllm import vllm_fixes
from tonnage.doctor.launch import read_launch
from tonnage.doctor.log.lines import read_pieces
from tonnage.doctor.log.patterns import Phase
from tonnage.doctor.log.runs import Paste, Run, read_paste
from tonnage.doctor.named_model import describe, describe_if_at_hand, hub_name
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.hardware.gpus import find_gpu

# Of the failures of one start, the first here is the cause, and the others follow from it.
_ROOTS = (
    *("tp_heads_not_divisible", "max_len_over_model_limit", "free_memory_below_utilization", "profiling_disturbed"),
    *("max_num_seqs_exceeds_state", "context_exceeds_kv", "no_memory_for_cache_blocks", "oom_loading_weights"),
    *("oom_sampler_warmup", "oom_profiling", "oom_at_runtime", "oom", "shm_too_small", "host_oom_killed"),
)
# The innermost frames first: capturing and profiling also run the model, and a worker's set-up also loads it.
_FRAMES = {
    "in_sampler": "oom_sampler_warmup",
    "in_capturing": "oom_cuda_graphs",
    "in_profiling": "oom_profiling",
    "in_allocating": "oom_allocating_kv",
    "in_serving": "oom_at_runtime",
    "in_loading": "oom_loading_weights",
}
_PHASES = {
    Phase.LOADING: "oom_loading_weights",
    Phase.PROFILING: "oom_profiling",
    Phase.ALLOCATING: "oom_allocating_kv",
    Phase.CAPTURING: "oom_cuda_graphs",
    Phase.SERVING: "oom_at_runtime",
}
_FIGURES = (
    *("max_model_len", "kv_tokens", "gpu_blocks", "cpu_blocks", "weights_gib", "kv_needed_gib", "kv_available_gib"),
    *("total_gpu_gib", "free_gib", "utilization"),
)
_WHILE_SERVING = ("requests_preempted", "prompt_too_long")  # the server lives on, so these come last
_FULL_CACHE_PERCENT = 98
_LINES = (
    "`Initializing ... LLM engine ... with config`, `Model loading took` or `Loading model weights took`, and "
    "`Available KV cache memory` or `# GPU blocks`"
)


def diagnose(log: IO[bytes], model: str | None = None, gpu: Gpu | None = None, count: int | None = None) -> Diagnosis:
    """`model` and `gpu` overrule what the log says."""
    paste = read_paste(read_pieces(log))
    runs = paste.runs
    cases: dict[str, Case] = {}
    for run in reversed(runs):  # the latest start is the one that the user is asking about
        name = model or _logged_model(run)
        card = gpu or (find_gpu(run.settings["gpu"]) if "gpu" in run.settings else None)
        for kind, stated in _failures(run):
            if kind not in cases:
                launch = read_launch(name or "MODEL", run.settings.get("model"), run.flags)
                described = describe(model, launch) if model else None
                if name and not model and not cases:  # a look-up may wait for the network, so there is only one
                    described = describe_if_at_hand(name, launch)
                cases[kind] = Case(run, kind, stated, _engine(run), name, launch, described, card, count)
    if model and not cases:
        describe(model)  # a wrong name is an error all the same
    ordered = sorted(cases.values(), key=lambda case: case.kind in _WHILE_SERVING)
    run = ordered[0].run if ordered else runs[-1]
    findings, notes = [_finding(case) for case in ordered], list(_notes(ordered, paste))
    return Diagnosis(_engine(run), run.settings.get("version"), model or _logged_model(run), findings, notes)


def _logged_model(run: Run) -> str | None:
    return hub_name(printable(run.settings["model"])) if "model" in run.settings else None


def _engine(run: Run) -> str | None:
    """SGLang and TGI use parts of vLLM, and Ollama uses llama.cpp."""
    named = {pattern.engine for pattern in run.patterns}
    return next((engine for engine in ("sglang", "tgi", "ollama", "llama.cpp", "vllm") if engine in named), None)


def _failures(run: Run) -> Iterator[tuple[str, dict[str, float]]]:
    failures = dict(run.failures)
    if {"small_shm", "nccl_error"} <= run.signs:  # neither proves it alone
        failures.setdefault("shm_too_small", {})
    if root := next((kind for kind in _ROOTS if kind in failures), None):
        pytorch = failures.get("oom", {}) if root.startswith("oom") else {}
        kind = _kind_of_oom(run) if root == "oom" else root
        yield kind, pytorch | failures[root]
    is_full = run.figures.get("cache_usage", 0) >= _FULL_CACHE_PERCENT and run.figures.get("waiting")
    if not root and (is_full or "preempted" in run.signs):
        yield "requests_preempted", {}
    if "prompt_too_long" in failures:
        yield "prompt_too_long", failures["prompt_too_long"]


def _kind_of_oom(run: Run) -> str:
    if framed := next((kind for sign, kind in _FRAMES.items() if sign in run.signs), None):
        return framed
    if run.phase:
        return _PHASES[run.phase]
    return "oom_loading_weights" if run.has_header or _engine(run) == "llama.cpp" else "oom_at_runtime"


def _finding(case: Case) -> Finding:
    run = case.run
    shows_when = run.phase or run.has_header or _FRAMES.keys() & run.signs
    if case.kind == "oom_at_runtime" and "oom" in run.failures and not shows_when:
        case = replace(case, run=replace(run, signs=run.signs | {"phase_unknown"}))
    engine = case.engine or "vllm"
    theirs = _ranked([*(vllm_fixes(case) if engine == "vllm" else ()), *other_fixes(case, engine)])
    figures = {name: value for name in _FIGURES if (value := case.figure(name)) is not None}
    title, cause = explain(case)
    return Finding(case.kind, title, figures, cause, budget(case), [*theirs, *tonnage_fixes(case)])


def _ranked(fixes: list[Fix]) -> list[Fix]:
    """Those for the hardware at hand first. A doubtful one is kept only if it would lose less than each sure one."""
    least = min((fix.loss for fix in fixes if not fix.doubtful), default=Loss.HARDWARE)
    kept = (fix for fix in fixes if not fix.doubtful or fix.loss < least or fix.loss == Loss.HARDWARE)
    return sorted(kept, key=lambda fix: (fix.loss == Loss.HARDWARE, fix.doubtful, fix.loss))


def _notes(cases: list[Case], paste: Paste) -> Iterator[str]:
    last = paste.runs[-1]
    if not cases:
        yield "This log shows no memory failure."
        tokens, context = last.figures.get("kv_tokens"), last.figures.get("max_model_len")
        if _engine(last) == "sglang" and tokens and context and tokens < context:
            yield f"But its cache holds {tokens:,.0f} tokens, so no request can use the context of {context:,.0f}."
        if not last.started and last.phase != Phase.SERVING:
            yield (
                "If the engine did fail, its last lines only say that a worker died. Look further up for the first "
                f"`ValueError`, `out of memory` or `Killed`, and paste that with the lines that hold {_LINES}."
            )
        return
    first = cases[0]
    if last.started and not last.failures and last is not first.run:
        yield "A later start in this log succeeded."
    if paste.is_thread:
        yield "This looks like a thread, so only its first post was read."
    if first.wrapper:
        yield "The flags are vLLM's. The program that started it may spell them otherwise, or take them as settings."
    if first.engine is None and first.is_oom:
        yield "The log does not name its engine, so the flags are vLLM's."
    if (first.is_cache_too_small or first.is_oom) and not first.on_cpu:
        if not first.run.has_header and first.figure("weights_gib") is None and first.engine in ("vllm", None):
            yield f"For exact figures, also paste the lines above the error that hold {_LINES}."
        elif not first.described or not first.total_gib:
            known = {"--model MODEL": first.described, "--gpu NAME": first.total_gib}
            lacking = [flag for flag, value in known.items() if not value]
            yield f"For more exact figures, add {' and '.join(lacking)}."
