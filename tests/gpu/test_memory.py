"""What an engine takes, against its plan. On a GPU the model has Llama 8B's shapes."""

import pytest

from tests.support.gpu_memory import measure_apart
from tests.support.triton_rig import ON_GPU
from tonnage.cli.selftest.samples import LLAMA
from tonnage.core.sizes import GIB, MIB

pytestmark = pytest.mark.slow

LLAMA_8B = {**LLAMA.config, "num_hidden_layers": 32}
TINY = {"num_hidden_layers": 1, "vocab_size": 200, "hidden_size": 64, "intermediate_size": 96}
TINY = LLAMA_8B | TINY | {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
SETTINGS = {"int4": {"quantization": "int4"}, "16 bits": {}, "spilling": {"kv_cache_memory_bytes": 512 * MIB}}


@pytest.fixture(scope="module", params=SETTINGS if ON_GPU else ["int4"])
def measured(request):
    if not ON_GPU:
        return measure_apart(TINY, [2], max_num_seqs=1, **SETTINGS[request.param])
    return measure_apart(LLAMA_8B, [3000, 12000, *[50] * 60], **SETTINGS[request.param])


def test_the_buffers_are_those_of_the_plan(measured):
    plan, figures = measured
    items, buffers = plan["devices"][0]["items"], plan["stages"][0]["buffers"]
    planned = sum(items.values()) - items["runtime"] - items["graphs"]
    # For the packer's temporaries, and for long steps only.
    spare = buffers["load"] + buffers.get("unpacked", 0) + buffers.get("library_outputs", 0)
    assert planned - spare <= figures["buffers"] == figures["buffers_at_start"] <= planned


@pytest.mark.skipif(not ON_GPU, reason="it asks the driver")
def test_the_device_holds_no_more_than_was_planned(measured):
    plan, figures = measured
    planned = sum(plan["devices"][0]["items"].values())
    print(f"planned {planned / MIB:,.0f} MiB, measured {figures['device'] / MIB:,.0f} MiB")
    assert planned - 640 * MIB < figures["device"] <= planned
    most = figures["torch_at_start"] + plan["stages"][0]["buffers"].get("library_outputs", 0) + 8 * MIB
    assert max(figures["torch_peak"], figures["torch_peak_in_load"]) <= most


def test_a_load_takes_little_host_memory(measured):
    plan, figures = measured
    own_items = plan["spill"]["host_bytes"] + plan["spill"]["weight_bytes"]
    assert figures["host_peak_in_load"] - figures["host_before_load"] - own_items < 2 * GIB
    assert figures["host_peak"] <= plan["host"]["peak_bytes"]
