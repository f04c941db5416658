import itertools
import re
from dataclasses import replace

import pytest

from tests.support.planning import config, machine, model, spec_of
from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB, parse_size
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.ladder import Planner, make_plan
from tonnage.planner.report import render_plan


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
        (machine(gpus_gib=[10]), [*FREEING, "spill_kv", "stream_weights"]),
    ],
)
def test_rungs_are_taken_in_order_and_only_as_needed(hardware, taken):
    plan = make_plan(model(), hardware, Options())
    assert plan.fits and plan.max_model_len == 32768 and rungs(plan) == taken
    assert (plan.resident_tokens == 32768) == ("spill_kv" not in taken)


@pytest.mark.parametrize(("gib", "least_resident"), [(23.5, 32768), (44.4, 262144)])
def test_a_large_hybrid_in_4_bits_serves_its_context_from_one_card_without_streaming(gib, least_resident):
    sizes = {"hidden_size": 5120, "intermediate_size": 18432, "vocab_size": 250_000, "max_position_embeddings": 262144}
    heads = {"head_dim": 256, "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    spec = model("Qwen3_5ForCausalLM", num_hidden_layers=64, quantization_config=nvfp4, **sizes, **heads)
    plan = make_plan(spec, machine(gpus_gib=[gib]), Options())
    assert plan.fits and plan.model.parameters > 27e9 and plan.cache.state_pages
    assert plan.max_model_len == 262144 and plan.resident_tokens >= least_resident and not plan.spill.weight_bytes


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


def test_a_little_more_memory_never_brings_a_worse_cut_into_stages():
    sizes = {"hidden_size": 1024, "intermediate_size": 1000, "num_hidden_layers": 5, "num_key_value_heads": 1}
    spec = model("MixtralForCausalLM", **sizes, num_local_experts=4, max_position_embeddings=2**20)
    machines = (machine(gpus_gib=[1.5 + step / 100] * 3) for step in range(100))
    options = Options(pipeline_parallel_size=3)
    plans = map(Planner(spec, options).plan, machines, itertools.repeat(options))
    tokens = list(
        itertools.islice((plan.resident_tokens for plan in plans if plan.fits and not plan.offloaded_bytes), 12)
    )
    assert tokens == sorted(tokens) and tokens[0] < tokens[-1] < 2**20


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
    text = " ".join(text.split())
    assert text.startswith("m does not fit: 32,768 tokens need 4.00 GiB of KV cache; memory has 2.")
    assert all(words in text for words in ("spilling is off", "--kv-disk-bytes", "fp8", "--max-model-len"))


TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 2, "vocab_size": 256}


def offered(plan):
    return [" ".join(option.flags) for option in plan.options]


@pytest.mark.parametrize("context", [512, 2048, 32768, 2**20])
def test_a_refusal_offers_no_limit_below_what_it_says_it_needs(context):
    plan = make_plan(model(**TINY, max_position_embeddings=context), machine(), Options(memory_limit=64 * MIB))
    needed = parse_size(re.search(r"at least ([\d.]+ \w+) of memory", plan.refusal)[1])
    least = min(parse_size(option.flags[1]) for option in plan.options if option.flags[0] == "--memory-limit")
    assert needed - MIB < least < 1.1 * needed


def test_with_no_limit_a_cpus_pool_takes_a_quarter_of_what_is_free_or_one_context():
    def pool(ram_gib, **flags):
        return make_plan(model(), machine(ram_gib), Options(**flags)).devices[0].items["kv_cache"]

    assert pool(64) == 16 * GIB and pool(24, max_model_len=65536, allow_long_max_model_len=True) == 8 * GIB
    assert pool(64, memory_limit=64 * GIB) > 48 * GIB and pool(64, gpu_memory_utilization=1) > 48 * GIB


def test_a_pool_that_holds_the_context_never_shows_fewer_tokens():
    spec = model("Gemma2ForCausalLM", sliding_window=1024, head_dim=128)
    plan = make_plan(spec, machine(), Options(kv_cache_memory_bytes=3 * GIB))
    assert plan.is_resident and 32768 < plan.pool_tokens < 2 * 32768


def test_int4_is_not_offered_where_it_gains_no_more_than_int8():
    options = Options(kv_cache_memory_bytes=GIB, memory_limit=12 * GIB)
    flags = offered(make_plan(model(), machine(), options))
    assert "--quantization int8" in flags and "--quantization int4" not in flags


def test_fewer_adapter_slots_are_offered_where_that_is_enough():
    options = Options(max_loras=8, max_lora_rank=256)
    assert "--max-loras 1" in offered(make_plan(spec_of(config(), options), machine(gpus_gib=[22]), options))


def on_turing(gib):
    return replace(machine(), gpus=(Gpu("T4", gib * GIB, gib * GIB, (7, 5)),))


@pytest.mark.parametrize("architecture", ["Gemma2ForCausalLM", "Gemma3ForCausalLM", "Glm4ForCausalLM"])
def test_a_model_that_overflows_fp16_never_runs_in_it_on_a_gpu(architecture):
    plan = make_plan(model(architecture), on_turing(16), Options())
    assert plan.model.dtype == plan.cache.dtype == "fp32" and plan.options and "--dtype float16" not in offered(plan)
    in_fp16 = model(architecture, torch_dtype="float16")
    assert make_plan(in_fp16, machine(gpus_gib=[80]), Options()).model.dtype == "bf16"
    assert make_plan(in_fp16, machine(), Options(dtype="fp16")).model.dtype == "fp16"
    with pytest.raises(InputError, match="overflows float16 on a GPU: use --dtype float32"):
        make_plan(in_fp16, on_turing(16), Options(dtype="fp16"))
