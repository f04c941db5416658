"""The Tonnage commands for the start that failed, with their plans where the config and the GPU are known."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from tonnage.config.flag_table import flag_name
from tonnage.config.serve_command import SECRETS, serve_command
from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB
from tonnage.core.terminal import model_word, shell_word
from tonnage.doctor.case import Case
from tonnage.doctor.findings import Fix, Loss
from tonnage.doctor.launch import Launch
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.hardware.gpus import MAX_GPUS, why_unsupported
from tonnage.planner.plan import Plan
from tonnage.planner.sizing import plan_for_gpus

_NOT_OURS_TO_FIX = ("max_len_over_model_limit", "prompt_too_long", "shm_too_small", "requests_preempted")
_UNPLANNED = (
    "Counts every buffer before loading, and moves what does not fit to RAM or disk, so the context stays whole. "
    "`tonnage plan` shows whether it can run this model, and how."
)
# Each program's name, and its usual command, for a log that does not show the user's.
_WRAPPERS = {
    "swift": ("ms-swift", "swift deploy --infer_backend vllm --model"),
    "functionary": ("functionary", "python server_vllm.py --model"),
    "xinference": ("Xinference", "xinference-local"),
}


def tonnage_fixes(case: Case) -> Iterator[Fix]:
    unrunnable = (case.described and case.described.obstacle) or (case.gpu and why_unsupported(case.gpu))
    is_foreign = case.engine in ("llama.cpp", "ollama") or case.has("amd") or case.has("other_device")
    if case.kind in _NOT_OURS_TO_FIX or unrunnable or is_foreign or not (launch := case.launch):
        return
    most = case.described.spec.max_context if case.described else None
    flags = launch.flags | ({"device": "cpu"} if case.on_cpu else {})
    # Without the config, a context that did not fit is taken to be the model's own, unless a flag gave it.
    if case.context and case.context != most and (most or case.kind != "context_exceeds_kv"):
        flags["max_model_len"] = case.context
    is_over_limit = most is not None and case.context > most
    environment = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"} if is_over_limit and case.has("allows_long") else {}
    remarks = " ".join(_remarks(launch, needs_scaling=is_over_limit and not environment))
    try:
        options = replace(launch.engine_args().to_options(), max_model_len=case.context or None)
        options = replace(options, allow_long_max_model_len=True)
        if case.wrapper:
            yield from _as_vllm(case, case.wrapper, options)
        plan = _plan(case, options)
    except InputError:  # `serve` would refuse it too
        return
    if plan is None or plan.fits:
        command = serve_command(launch.model, flags)
        words, effect = shlex.split(" ".join(command[3:])), f"{_effect(plan)} {remarks}".strip()
        assignments = [f"{name}={value}" for name, value in environment.items()]
        yield Fix(_loss(plan), words, effect, "tonnage", environment, [*assignments, *command])


def _remarks(launch: Launch, *, needs_scaling: bool) -> Iterator[str]:
    if launch.unreadable:
        yield f"Add your {', '.join(map(flag_name, launch.unreadable))}, which the log does not show in full."
    elif needs_scaling:
        yield "Add the RoPE scaling that gave the model this context, which the log does not show."
    if launch.refused:
        yield f"It leaves out {', '.join(map(flag_name, launch.refused))}, which Tonnage does not take as given."


def _as_vllm(case: Case, wrapper: str, options: Options) -> Iterator[Fix]:
    """These programs pass their own utilization and parallel sizes, which Tonnage keeps to."""
    name, usual = _WRAPPERS[wrapper]
    theirs = replace(
        options,
        gpu_memory_utilization=case.utilization,
        tensor_parallel_size=case.tensor,
        pipeline_parallel_size=case.pipeline,
    )
    try:
        plan = _plan(case, theirs) if case.knows_layout else None
    except InputError:
        return
    if plan and not plan.fits:
        return
    own = _own_command(case.run.settings.get("wrapper_command", ""))
    command = own or [*usual.split(), *([model_word(case.model or "MODEL")] if usual.endswith("--model") else [])]
    effect = f"Keeps {name}, with Tonnage in vLLM's place; install Tonnage beside it"
    effect += ". " if own else ", and add your other flags. "
    effect += _effect(plan) if plan else "What does not fit moves to RAM or disk, so the context stays whole."
    yield Fix(_loss(plan), [], effect, "tonnage", command=["tonnage", "as-vllm", *command])


def _own_command(text: str) -> list[str]:
    """The words of the command that the log shows, quoted and without its secrets; none if it cannot be read."""
    try:
        words = shlex.split(re.split(r"`| [|&;>#]| \d>", text)[0])
    except ValueError:
        return []
    shown: list[str] = []
    secret = None  # what stands for the values of the last flag
    for word in words:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            secret = SECRETS.get(flag.lstrip("-").replace("-", "_").replace("hub_token", "hf_token"))
            shown += [shell_word(flag), secret] if secret else [shell_word(word)]
        elif not secret:
            shown.append(shell_word(word))
    return shown


def _plan(case: Case, options: Options) -> Plan | None:
    total, described = case.total_gib, case.described
    if not described or not total or not 0 < total < 2**12 or case.on_cpu:
        return None
    free = case.figure("free_gib") if case.kind == "free_memory_below_utilization" else total - case.others_gib
    free_bytes = int(min(total, max(0, total if free is None else free)) * GIB)
    card = case.gpu or Gpu(f"GPU of {total:.2f} GiB", 0, 0)
    gpu = replace(card, total_bytes=int(total * GIB), free_bytes=free_bytes)
    plan = plan_for_gpus(described.spec, [gpu] * min(MAX_GPUS, case.gpu_count or case.ranks), options)
    logged = case.figure("weights_gib")  # a folder or an id here may hold another model than the one that failed
    is_same_model = not logged or 0.7 < logged * case.ranks * GIB / plan.model.weight_bytes < 1.4
    return plan if is_same_model else None


def _loss(plan: Plan | None) -> Loss:
    return Loss.NOTHING if plan and plan.is_resident else Loss.SPEED


def _effect(plan: Plan | None) -> str:
    if plan is None:
        return _UNPLANNED
    served = f"Serves all {plan.max_model_len:,} tokens on {len(plan.devices)} x {plan.devices[0].name}"
    tier = "disk" if plan.unified else "host RAM"
    if plan.spill.weight_bytes:
        return f"{served}, but slowly, as some weights stream from {tier}."
    if plan.spill.expert_bytes:
        return f"{served}, with some experts read from {tier}: slower, with the same results."
    if plan.is_resident:
        return f"{served}, at full speed."
    return f"{served}: {plan.resident_tokens:,} at full speed, and the rest from {tier} with the same results."
