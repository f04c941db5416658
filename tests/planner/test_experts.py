"""The rung that takes routed experts off the device, and the pool for which weights make room."""

from dataclasses import replace

import pytest

from tests.support.planning import machine, model, options
from tonnage.core.options import Options
from tonnage.core.sizes import GIB
from tonnage.planner.ladder import Planner

# Qwen3-30B-A3B: 54 GiB of experts, 2.9 of other weights, and 96 KiB of KV cache a token.
SIZES = {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MIXTURE = Planner(model("Qwen3MoeForCausalLM", **SIZES, **EXPERTS, max_position_embeddings=262144), Options())
LAYER_BYTES = 54 * GIB // 48


def planned(hardware, *flags, planner=MIXTURE):
    plan = planner.plan(hardware, options(*flags))
    assert not plan.fits or plan.host.peak_bytes <= plan.host.budget_bytes
    return plan


def rungs(plan):
    return [decision.rung for decision in plan.decisions]


def test_a_gpu_keeps_as_many_layers_experts_as_fit_and_ram_holds_the_rest():
    plan = planned(machine(gpus_gib=[24]), "--max-model-len", 40960)
    device, experts = plan.devices[0], plan.stages[0].experts
    assert rungs(plan)[-1] == "experts_off_device" and plan.resident_tokens == 40960 and not plan.is_resident
    assert 23.5 * GIB - LAYER_BYTES < sum(device.items.values()) <= device.budget_bytes
    assert plan.to_json()["spill"]["expert_bytes"] == len(experts.layers) * LAYER_BYTES < plan.host.peak_bytes
    assert not experts.cache_slots and not experts.copied and plan.step.rows == 2048


@pytest.mark.parametrize(("context", "resident"), [(98304, 98304), (131072, 32768), (262144, 32768)])
def test_the_pool_gets_the_context_only_if_that_leaves_the_experts_as_much(context, resident):
    plan = planned(machine(gpus_gib=[24]), "--max-model-len", context)
    assert plan.resident_tokens == resident and ("spill_kv" in rungs(plan)) == (resident < context)


def test_the_floor_yields_to_a_flag_and_shrinks_before_layers_stream():
    assert planned(machine(gpus_gib=[24]), "--kv-cache-memory-bytes", "96MiB").resident_tokens == 1024
    small = planned(machine(gpus_gib=[5]))
    assert (
        4096 < small.resident_tokens < 32768 and small.spill.expert_bytes == 54 * GIB and not small.spill.weight_bytes
    )
    smaller = planned(machine(gpus_gib=[3]))
    assert smaller.resident_tokens == 4096 and smaller.spill.expert_bytes == 54 * GIB
    assert 0 < smaller.spill.weight_bytes < 2 * GIB


def test_streamed_layers_leave_room_for_ordinary_requests():
    dense = Planner(model(), Options())
    assert planned(machine(8), planner=dense).resident_tokens == 4096
    assert planned(machine(8), "--max-model-len", "auto", planner=dense).max_model_len == 4096
    assert 256 <= planned(machine(1.5), planner=dense).resident_tokens < 4096


def test_without_a_tier_for_kv_the_pool_gets_the_context():
    plan = planned(machine(40), "--kv-disk-bytes", 0)
    assert plan.fits and plan.resident_tokens == 262144 and plan.spill.expert_bytes


@pytest.mark.parametrize("hardware", [machine(16), machine(16, [8])], ids=["cpu", "gpu"])
def test_where_ram_is_short_a_cache_takes_what_is_left_of_it(hardware):
    plan = planned(hardware)
    experts = plan.stages[0].experts
    assert plan.spill.expert_cache_bytes == experts.cache_slots * experts.slot_bytes > 8 * GIB
    assert plan.host.budget_bytes - plan.host.peak_bytes < experts.slot_bytes


def test_a_disk_that_already_holds_the_experts_needs_no_room_for_them():
    small = machine(16, disk_gib=30)
    assert "54.00 GiB of its weights must be read from disk" in planned(small).refusal
    assert planned(replace(small, disk=replace(small.disk, packed_bytes=54 * GIB))).fits


def test_without_cpu_kernels_a_gpu_has_room_to_copy_a_layers_experts():
    stage = planned(replace(machine(gpus_gib=[24]), has_cpu_kernels=False)).stages[0]
    assert stage.experts.copied and stage.buffers["expert_staging"] == LAYER_BYTES


def test_flags_force_the_rung():
    flags = ("--cpu-offload-gb", 10, "--cpu-offload-params", "experts", "--max-model-len", 8192)
    on_gpu, on_cpu = planned(machine(gpus_gib=[80]), *flags), planned(machine(), *flags)
    assert rungs(on_gpu) == rungs(on_cpu) == ["experts_off_device"] and "asks" in on_gpu.decisions[0].why
    assert on_gpu.spill.expert_bytes == 9 * LAYER_BYTES and not on_gpu.spill.weight_bytes
    assert 43.99 * GIB < on_cpu.spill.expert_cache_bytes <= 44 * GIB
    assert planned(machine(), *flags, planner=Planner(model(), Options())).is_resident


def test_experts_that_must_leave_anyway_count_as_the_weights_that_a_flag_offloads():
    plain, flagged = (planned(machine(gpus_gib=[24]), "--cpu-offload-gb", size) for size in (0, 10))
    assert not flagged.spill.weight_bytes and flagged.spill.expert_bytes == plain.spill.expert_bytes
