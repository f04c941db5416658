"""The Tonnage command for the model that failed, with its plan where the config and the GPU are known."""

from collections.abc import Iterator

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.shown import model_word
from tonnage.core.sizes import GIB
from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss
from tonnage.planner.catalogue import MOST_GPUS, why_unsupported
from tonnage.planner.hardware import Gpu
from tonnage.planner.plan import Plan
from tonnage.planner.sizing import plan_for_gpus

_NOT_OURS_TO_FIX = ("max_len_over_model_limit", "prompt_too_long", "shm_too_small")
_UNPLANNED = (
    "Counts every buffer before loading, and moves what does not fit to RAM or disk, so the context stays whole. "
    "`tonnage plan` with --gpu NAME shows whether it can run this model, and how."
)


def tonnage_fix(case: Case) -> Iterator[Fix]:
    unrunnable = (case.described and case.described.obstacle) or (case.gpu and why_unsupported(case.gpu))
    if case.kind in _NOT_OURS_TO_FIX or unrunnable or case.engine in ("llama.cpp", "ollama"):
        return
    most = case.described.spec.max_context if case.described else None
    context = case.context if case.context and case.context < (most or 0) else None
    if most is None and case.kind != "context_exceeds_kv":
        context = case.context or None
    flags = ["--max-model-len", str(context)] if context else []
    plan = _plan(case, Options(max_model_len=context))
    if plan and not plan.fits:
        return
    loss = Loss.NOTHING if plan and plan.is_resident else Loss.SPEED
    command = ["tonnage", "serve", model_word(case.model or "MODEL"), *flags]
    yield Fix(loss, flags, _effect(plan) if plan else _UNPLANNED, "tonnage", command=command)


def _plan(case: Case, options: Options) -> Plan | None:
    total, described = case.total_gib, case.described
    if not described or not total or not 0 < total < 2**12 or case.on_cpu:
        return None
    free = case.figure("free_gib") if case.kind == "free_memory_below_utilization" else total - case.others_gib
    name, capability = (case.gpu.name, case.gpu.capability) if case.gpu else (f"GPU of {total:.2f} GiB", None)
    gpu = Gpu(name, int(total * GIB), int(min(total, max(0, total if free is None else free)) * GIB), capability)
    count = min(MOST_GPUS, case.gpu_count or case.tensor * case.pipeline)
    try:
        plan = plan_for_gpus(described.spec, [gpu] * count, options)
    except InputError:
        return None
    logged = case.figure("weights_gib")  # a folder or an id here may hold another model than the one that failed
    is_same_model = not logged or 0.7 < logged * case.tensor * case.pipeline * GIB / plan.model.weight_bytes < 1.4
    return plan if is_same_model else None


def _effect(plan: Plan) -> str:
    served = f"Serves all {plan.max_model_len:,} tokens on {len(plan.devices)} x {plan.devices[0].name}"
    if plan.spill.weight_bytes:
        return f"{served}, but slowly, as some weights stream from host RAM."
    if plan.is_resident:
        return f"{served}, at full speed."
    return f"{served}: {plan.resident_tokens:,} at full speed, and the rest from host RAM with the same results."
