"""Properties of plans for random models, machines and flags. TONNAGE_EXAMPLES=3000 runs them long."""

import os
from dataclasses import replace

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from tests.support.planning import config, machine, options, spec_of
from tonnage.core.errors import InputError
from tonnage.planner.ladder import Planner, make_plan
from tonnage.planner.report import render_plan

pytestmark = pytest.mark.slow

SEEDED = settings(
    max_examples=int(os.environ.get("TONNAGE_EXAMPLES", 100)), derandomize=True, deadline=None, database=None
)

_EXPERTS = {"num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
_FORMATS = [
    {"quant_method": "gptq", "bits": 4, "group_size": 128},
    {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": True},
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
]
configs = st.builds(
    config,
    st.sampled_from([f"{name}ForCausalLM" for name in ("Llama", "Gemma2", "Mixtral", "DeepseekV2", "MiniMax")]),
    hidden_size=st.sampled_from([1024, 4096]),
    intermediate_size=st.sampled_from([1000, 8192]),
    num_hidden_layers=st.integers(3, 13),
    num_key_value_heads=st.sampled_from([1, 8, 32]),
    vocab_size=st.sampled_from([32000, 151936]),
    max_position_embeddings=st.sampled_from([200, 8192, 131072]),
    tie_word_embeddings=st.booleans(),
    torch_dtype=st.sampled_from(["bfloat16", "bfloat16", "float32"]),
    quantization_config=st.none() | st.sampled_from(_FORMATS),
    **{key: st.just(value) for key, value in _EXPERTS.items()},
)
sizes = st.floats(-1, 6).map(lambda power: 2**power)
machines = st.builds(machine, sizes, st.lists(sizes, max_size=4), st.sampled_from([0, 2, 1000]))
_FLAGS = {
    "--memory-limit": ["600MiB", "3GiB", "20GiB"],
    "--gpu-memory-utilization": [0.3, 0.98],
    "--kv-cache-memory-bytes": ["1MiB", "300MiB"],
    "--kv-host-bytes": [0, "500MiB"],
    "--kv-disk-bytes": [0, "700MiB"],
    "--kv-cache-dtype": ["int8"],
    "--max-num-seqs": [1, 1000],
    "--max-num-batched-tokens": [16, 8192],
    "--max-model-len": ["auto"],
    "--cpu-offload-gb": [0.3],
    "--cpu-offload-params": ["experts"],
    "--quantization": ["int8"],
    "--tensor-parallel-size": [1, 2, 4],
    "--pipeline-parallel-size": [2, 3],
}
flag_lists = st.lists(
    st.sampled_from([(k, v) for k in _FLAGS for v in _FLAGS[k]]), max_size=3, unique_by=lambda f: f[0]
).map(lambda pairs: [word for pair in pairs for word in pair])


def planned(values, hardware, flags):
    asked = options(*flags)
    return Planner(spec_of(values, asked), asked).plan(hardware, asked)


@SEEDED
@given(configs, machines, flag_lists)
def test_items_stay_within_budgets_and_every_option_fits_as_stated(values, hardware, flags):
    try:
        planned(values, hardware, flags)
    except InputError:
        reject()
    plan = make_plan(spec_of(values, options(*flags)), hardware, options(*flags))
    if plan.fits:
        assert all(sum(device.items.values()) <= device.budget_bytes <= device.total_bytes for device in plan.devices)
        assert plan.host.peak_bytes <= plan.host.budget_bytes and plan.spill.disk_bytes <= hardware.disk.free_bytes
        for stage, device in zip(plan.stages, plan.devices[:: plan.parallel.tensor], strict=True):
            listed = sum(size for name, size in device.items.items() if name not in ("runtime", "graphs"))
            assert sum(stage.buffers.values()) == listed
    for option in plan.options:
        other = planned(values, hardware, [*flags, *option.flags])
        assert other.fits and other.resident_tokens == option.resident_tokens
    assert max(map(len, render_plan(plan, "model").splitlines())) <= 80


@SEEDED
@given(configs, sizes, flag_lists)
def test_unified_memory_counts_once(values, size, flags):
    hardware = machine(size + 2, [size + 2])
    try:
        plan = planned(values, replace(hardware, gpus=(replace(hardware.gpus[0], unified=True),)), flags)
    except InputError:
        reject()
    limit = min(hardware.available_bytes, options(*flags).memory_limit or hardware.available_bytes)
    assert not plan.fits or sum(plan.devices[0].items.values()) + plan.host.peak_bytes <= limit
    assert plan.fits or "host memory" not in plan.refusal  # the pool made room for the host's share


@SEEDED
@given(configs, sizes, st.sampled_from([1.002, 1.03, 1.2]), st.integers(0, 4), flag_lists)
def test_more_memory_never_gives_less_context_on_the_same_rung(values, size, factor, gpus, flags):
    asked, rising = options(*flags), [size * factor**power for power in range(12)]
    try:
        planner = Planner(spec_of(values, asked), asked)
        plans = [planner.plan(machine(gpus_gib=[gib] * gpus) if gpus else machine(gib), asked) for gib in rising]
    except InputError:
        reject()
    if asked.offload_weight_bytes and not asked.offload_only_experts:  # it streams nothing once experts must leave
        plans = [plan for plan in plans if not plan.spill.expert_bytes]
    # Weights that leave the device make room for a floor, so the pool shrinks where they come back.
    contexts = [
        (*plan.merit[:3], min(plan.resident_tokens, 4096 if plan.spill.weight_bytes else 2**30)) if plan.fits else ()
        for plan in plans
    ]
    assert contexts == sorted(contexts)


@SEEDED
@given(configs, sizes, st.lists(sizes, min_size=1, max_size=3))
def test_more_gpus_never_give_less_context_than_the_first_alone(values, first, others):
    try:
        one, all_of_them = (planned(values, machine(gpus_gib=gpus), []) for gpus in ([first], [first, *others]))
    except InputError:
        reject()
    assert not one.fits or all_of_them.merit >= one.merit
