from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tonnage.cli.command_line import read_command_line
from tonnage.cli.flags import FlagParser
from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB
from tonnage.models.blueprint import Blueprint, Layout
from tonnage.models.config import Config
from tonnage.models.families import FAMILIES
from tonnage.planner.hardware import Disk, Gpu, Hardware
from tonnage.planner.ladder import make_plan
from tonnage.planner.report import render_plan

QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def model(architecture="LlamaForCausalLM", **changes):
    """By default 13.5 GiB of weights, and 128 KiB of KV cache a token."""
    values = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    values |= {"num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 32768, **changes}
    return FAMILIES[architecture].describe(Blueprint(Config(values, "test"), architecture, "bf16", Layout()))


def machine(ram_gib=256.0, gpus_gib=(), disk_gib=1000):
    gpus = tuple(Gpu("card", int(size * GIB), int(size * GIB)) for size in gpus_gib)
    return Hardware(4, int(ram_gib * GIB), int(ram_gib * GIB), 0, Disk(Path("/disk"), disk_gib * GIB), gpus)


def options(*flags):
    return read_command_line(FlagParser("plan", ""), ["model", *map(str, flags)]).engine.to_options()


def rungs(plan):
    return [decision.rung for decision in plan.decisions]


FREEING = ["raise_gpu_share", "embedding_off_device", "shrink_chunk", "shrink_graphs"]


@pytest.mark.parametrize(
    ("hardware", "taken"),
    [
        (machine(32), []),
        (machine(18.15), ["embedding_off_device"]),
        (machine(16), ["embedding_off_device", "shrink_chunk", "spill_kv"]),
        (machine(8), ["embedding_off_device", "shrink_chunk", "spill_kv", "stream_weights"]),
        (machine(gpus_gib=[24, 24, 24]), []),
        (machine(gpus_gib=[20]), FREEING[:1]),
        (machine(gpus_gib=[16, 16, 16]), ["use_all_gpus"]),
        (machine(gpus_gib=[16]), [*FREEING, "spill_kv"]),
        (machine(gpus_gib=[8]), [*FREEING, "spill_kv", "stream_weights"]),
    ],
)
def test_rungs_are_taken_in_order_and_only_as_needed(hardware, taken):
    plan = make_plan(model(), hardware, Options())
    assert plan.fits and plan.max_model_len == 32768 and rungs(plan) == taken
    assert (plan.resident_tokens == 32768) == ("spill_kv" not in taken)


def test_a_share_that_the_user_set_is_not_raised():
    plan = make_plan(model(), machine(gpus_gib=[20]), Options(gpu_memory_utilization=0.9))
    assert plan.devices[0].budget_bytes == 18 * GIB and "raise_gpu_share" not in rungs(plan)


def test_a_gpu_that_another_process_uses_offers_only_what_is_free():
    shared = replace(machine(), gpus=(Gpu("card", 80 * GIB, 20 * GIB),))
    assert make_plan(model(), shared, Options(gpu_memory_utilization=0.9)).devices[0].budget_bytes < 20 * GIB


def test_behind_a_gpu_the_host_fills_before_the_disk():
    plan = make_plan(model(), machine(4, [16]), Options())
    assert plan.spill.host_bytes > GIB and plan.spill.disk_bytes > GIB and plan.host.peak_bytes <= 4 * GIB


def test_stages_are_balanced_by_bytes_over_unequal_cards():
    plan = make_plan(model(), machine(gpus_gib=[6, 12, 6]), Options(pipeline_parallel_size=3))
    first, middle, last = (len(stage.layers) for stage in plan.stages)
    assert plan.resident_tokens == 32768 and first + middle + last == 32 and middle > 2 * max(first, last)


def test_a_tensor_size_that_cannot_work_is_refused_with_one_that_does():
    with pytest.raises(
        InputError, match=r"32 attention heads.*use --tensor-parallel-size 1 --pipeline-parallel-size 3"
    ):
        make_plan(model(), machine(gpus_gib=[24] * 3), Options(tensor_parallel_size=3))


def test_auto_is_the_longest_context_that_needs_no_spilling():
    plan = make_plan(model(), machine(16), Options(max_model_len="auto"))
    longer = make_plan(model(), machine(16), Options(max_model_len=plan.max_model_len + 1))
    assert plan.resident_tokens == plan.max_model_len < 32768 and "spill_kv" in rungs(longer)


def test_a_window_keeps_only_its_pages():
    plan = make_plan(model("MistralForCausalLM", sliding_window=4096), machine(), Options())
    assert 512 * MIB < plan.model.kv_bytes < 600 * MIB


def test_a_refusal_states_the_numbers_and_the_flags():
    text = render_plan(make_plan(model(), machine(16), Options(kv_disk_bytes=0)), "m")
    assert text.startswith("m does not fit: 32,768 tokens need 4.00 GiB of KV cache; memory has 2.")
    assert all(words in text for words in ("spilling is off", "--kv-disk-bytes", "fp8", "--max-model-len"))


models = st.builds(
    model,
    st.sampled_from(["LlamaForCausalLM", "Gemma2ForCausalLM", "MixtralForCausalLM"]),
    hidden_size=st.sampled_from([1024, 4096]),
    intermediate_size=st.sampled_from([1000, 8192]),
    num_hidden_layers=st.integers(3, 13),
    num_key_value_heads=st.sampled_from([1, 8, 32]),
    vocab_size=st.sampled_from([32000, 151936]),
    max_position_embeddings=st.sampled_from([200, 8192, 131072]),
    tie_word_embeddings=st.booleans(),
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
    "--cpu-offload-gb": [0.3],
}
flag_lists = st.lists(
    st.sampled_from([(k, v) for k in _FLAGS for v in _FLAGS[k]]), max_size=3, unique_by=lambda f: f[0]
)
flag_lists = flag_lists.map(lambda pairs: [word for pair in pairs for word in pair])


@QUICK
@given(models, machines, flag_lists)
def test_items_stay_within_budgets_and_every_option_fits_as_stated(spec, hardware, flags):
    plan = make_plan(spec, hardware, options(*flags))
    if plan.fits:
        assert all(sum(device.items.values()) <= device.budget_bytes for device in plan.devices)
        assert plan.host.peak_bytes <= plan.host.budget_bytes and plan.spill.disk_bytes <= hardware.disk.free_bytes
        for stage, device in zip(plan.stages, plan.devices[:: plan.parallel.tensor], strict=True):
            listed = sum(size for name, size in device.items.items() if name not in ("runtime", "graphs"))
            assert sum(stage.buffers.values()) - stage.buffers.get("kv_host", 0) == listed
    for option in plan.options:
        other = make_plan(spec, hardware, options(*flags, *option.flags))
        assert other.fits and other.resident_tokens == option.resident_tokens


@QUICK
@given(models, sizes, st.floats(1, 1.5), st.integers(0, 3), flag_lists)
def test_more_memory_never_gives_less_context(spec, size, factor, gpus, flags):
    small, large = (
        make_plan(spec, machine(gpus_gib=[gib] * gpus) if gpus else machine(gib), options(*flags))
        for gib in (size, size * factor)
    )
    assert not small.fits or (large.fits and large.resident_tokens >= small.resident_tokens)
