"""Runs a tiny mixture with all its routed experts off the device, in each of the places where they can be."""

from contextlib import closing
from dataclasses import replace

from tests.support.model_runs import PROMPT_LENGTHS, prepare, run_batch
from tonnage.engine.loop.core import EngineCore
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.ladder import Planner

ALL_EXPERTS = {"offload_weight_bytes": 1 << 30, "offload_only_experts": True}
MIXTURES = ("mixtral", "qwen3_moe", "qwen3_next", "gemma4_moe", "gpt_oss", "deepseek_v3", "minimax")
MIXTURES += ("nemotron_h", "lfm2_moe", "glm4_moe", "minimax_m2")
BEHIND_A_GPU = {
    "in RAM": {},
    "on disk": {"cache_slots": 3},
    "copied from RAM": {"cpu_kernels": False},
    "copied from disk": {"cpu_kernels": False, "cache_slots": 3},
}


def engine_with_experts_off(folder, disk=None, *, cache_slots=None, cpu_kernels=True, **options):
    """With `cache_slots` they are on the `disk` behind so many, even where the plan has more room."""
    files, spec, _, asked = prepare(folder, kv_disk_dir=disk and str(disk), **options)
    options = asked if asked.offload_only_experts else replace(asked, **ALL_EXPERTS)
    plan = Planner(spec, options).plan(replace(detect_hardware(options), has_cpu_kernels=cpu_kernels), options)
    assert plan.spill.expert_bytes
    if cache_slots:
        plan = replace(plan, stages=tuple(_with_cache(stage, cache_slots) for stage in plan.stages))
    return closing(EngineCore(files, spec, plan, options))


def generate_with_experts_off(folder, disk=None, lengths=PROMPT_LENGTHS, **options):
    with engine_with_experts_off(folder, disk, **options) as core:
        return run_batch(core, core._spec.vocab_size, lengths)


def _with_cache(stage, slots):
    if not stage.experts:
        return stage
    host_buffers = {**stage.host_buffers, "experts": slots * stage.experts.slot_bytes}
    return replace(stage, experts=replace(stage.experts, cache_slots=slots), host_buffers=host_buffers)
