"""The decode estimate, against the measurements that docs/performance.md records."""

import json
from dataclasses import replace

import pytest

import tonnage
from tests.support.planning import config as llama_config
from tests.support.planning import machine, model, options, save_config, spec_of
from tonnage.cli.main import main
from tonnage.core.sizes import GIB, MIB
from tonnage.planner.hardware import bandwidth
from tonnage.planner.hardware.linux import Machine
from tonnage.planner.ladder import Planner, make_plan
from tonnage.planner.sizing import with_more_ram

SMOL = {"vocab_size": 49152, "tie_word_embeddings": True}
SMOL_360M = SMOL | {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
SMOL_1_7B = SMOL | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_key_value_heads": 32}
# Qwen3-30B-A3B. A token chooses 72 MiB of the experts in each layer.
MIXTURE = {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def speed(folder, at=0, **flags):
    return tonnage.plan(folder, **flags)["decode_estimate"][at]["tokens_per_second"]


@pytest.mark.parametrize(("tokens", "measured"), [(128, 204), (8192, 194)])
def test_llama_8b_on_an_h200_is_as_measured(tmp_path, tokens, measured):
    folder = save_config(tmp_path, vocab_size=128256)
    assert speed(folder, -1, gpu="H200", max_model_len=tokens) == pytest.approx(measured, rel=0.02)


def test_narrow_numbers_show_no_gain_on_a_gpu(tmp_path, capsys):
    folder = save_config(tmp_path)
    plain = speed(folder, gpu="H200")
    assert speed(folder, gpu="H200", quantization="int8") == speed(folder, gpu="H200", kv_cache_dtype="fp8") == plain
    assert plain / speed(folder, gpu="H200", quantization="int4") == pytest.approx(1.3, rel=0.1)
    main(["plan", folder, "--gpu", "H200", "-q", "int4"])
    assert "no faster" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "flags", "measured"),
    [
        (SMOL_360M, ("--max-model-len", 64), 34.9),
        (SMOL_360M, ("--max-model-len", 4096), 28.0),
        (SMOL_360M, ("--max-model-len", 64, "-q", "int8"), 56.9),
        (SMOL_360M, ("--max-model-len", 64, "-q", "int4"), 83.1),
        (SMOL_1_7B, ("--max-model-len", 64), 7.2),
        (SMOL_1_7B, ("--max-model-len", 64, "-q", "int4"), 21.6),
    ],
)
def test_a_cpu_is_as_measured_on_two_zen_3_threads(shape, flags, measured):
    spec = spec_of(llama_config(**shape), options(*flags))
    plan = make_plan(spec, replace(machine(), threads=2, ram_gb_s=28.0), options(*flags))
    assert plan.decode[0].tokens_per_second == pytest.approx(measured, rel=0.25)


def test_a_cpu_of_unknown_bandwidth_gets_no_estimate():
    assert make_plan(model(), machine(), options()).decode == ()


def test_plan_measures_this_machine_unless_a_flag_states_its_ram(tmp_path):
    folder = save_config(tmp_path, num_hidden_layers=1, max_position_embeddings=4096)
    here, stated = (tonnage.plan(folder, device="cpu", **flags) for flags in ({}, {"ram_bandwidth": 0.5}))
    assert here["rates"]["ram_is_measured"] and not stated["rates"]["ram_is_measured"]
    assert speed(folder, device="cpu", ram_bandwidth=here["rates"]["ram_gb_s"]) == speed(folder, device="cpu")
    assert stated["rates"]["ram_gb_s"] == 0.5 and stated["decode_estimate"][0]["tokens_per_second"] < 1


def test_the_probe_is_skipped_where_its_buffer_would_not_fit():
    assert bandwidth.measure_ram_gb_s(replace(machine(), available_bytes=300 * MIB)) is None


def test_a_cache_that_cores_share_counts_once(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    for cpu, sharing in enumerate(["0-1", "0-1", "2-3"]):
        folder = tmp_path / f"devices/system/cpu/cpu{cpu}/cache/index3"
        folder.mkdir(parents=True)
        (folder / "size").write_text("32768K\n")
        (folder / "shared_cpu_list").write_text(sharing)
    assert Machine(sys=tmp_path).largest_cache_bytes() == 64 * MIB


@pytest.mark.parametrize(("flag", "limit"), [("bus_bandwidth", None), ("disk_bandwidth", "6GiB")])
def test_a_flag_changes_the_rate_of_the_tier_that_weights_stream_from(tmp_path, flag, limit):
    flags = {"gpu": "3060", "max_model_len": 256, "memory_limit": limit, "cpu_offload_gb": 8}
    folder = save_config(tmp_path)
    streamed_bytes = tonnage.plan(folder, **flags)["spill"]["weight_bytes"]
    slow, fast = (speed(folder, **flags, **{flag: rate}) for rate in (1, 2))
    assert 1 / slow - 1 / fast == pytest.approx(streamed_bytes / 2e9, rel=0.02)


def test_the_plan_states_its_rates_and_its_command_leaves_them_out(tmp_path, capsys):
    words = ["plan", save_config(tmp_path), "--gpu", "4090", "--disk-bandwidth", "7"]
    main(words)
    assert "assumes RAM at 60 GB/s, bus 25, disk 7" in capsys.readouterr().out
    main([*words, "--json"])
    assert "--disk" not in json.loads(capsys.readouterr().out)["command"]


@pytest.mark.parametrize("value", ["0", "-1", "fast", "nan", "6e10"])
def test_a_bad_rate_is_refused_by_name(tmp_path, capsys, value):
    assert main(["plan", save_config(tmp_path), "--gpu", "4090", f"--ram-bandwidth={value}"]) == 2
    assert "--ram-bandwidth" in capsys.readouterr().err


def test_experts_in_ram_cost_the_chosen_ones_at_its_rate(tmp_path):
    folder = save_config(tmp_path, "Qwen3MoeForCausalLM", **MIXTURE)
    slow, fast = (tonnage.plan(folder, gpu="4090", ram_bandwidth=rate) for rate in (10, 20))
    seconds = [1 / plan["decode_estimate"][0]["tokens_per_second"] for plan in (slow, fast)]
    assert seconds[0] - seconds[1] == pytest.approx(slow["spill"]["expert_bytes"] * 8 / 128 / (0.95 * 20e9), rel=0.02)


@pytest.mark.parametrize(("cached_share", "hit_rate"), [(1 / 32, 0), (1 / 8, 0.67), (1 / 4, 0.81), (5 / 8, 0.905)])
def test_experts_on_disk_cost_what_the_cache_misses(cached_share, hit_rate):
    spec, hardware = model("Qwen3MoeForCausalLM", **MIXTURE), replace(machine(), ram_gb_s=50.0)
    asked = options("--cpu-offload-params", "experts", "--cpu-offload-gb", 54 * (1 - cached_share))
    planner = Planner(spec, asked)
    slow, fast = (planner.plan_with_estimates(hardware, replace(asked, disk_bandwidth=rate)) for rate in (0.5, 1))
    missed_bytes = 48 * 72 * MIB * (1 - hit_rate)
    assert 1 / slow.decode_speed - 1 / fast.decode_speed == pytest.approx(missed_bytes / 1e9, rel=0.03)


def test_the_options_of_a_slow_plan_are_faster_by_what_they_say(tmp_path):
    folder, flags = save_config(tmp_path, "Qwen3MoeForCausalLM", **MIXTURE), {"gpu": "4090", "memory_limit": "24GiB"}
    plan = tonnage.plan(folder, **flags)
    assert [option["flags"][0] for option in plan["options"][:2]] == ["--memory-limit", "--gpu-count"]
    for option in plan["options"]:
        change = {name[2:].replace("-", "_"): value for name, value in zip(*[iter(option["flags"])] * 2, strict=True)}
        assert speed(folder, **flags | change) == option["tokens_per_second"]
        assert option["tokens_per_second"] >= 1.1 * plan["decode_estimate"][0]["tokens_per_second"]
        assert option["effect"].endswith(" tokens/s")


def test_a_machine_that_is_short_of_ram_learns_how_much_would_do():
    spec, hardware = model("Qwen3MoeForCausalLM", **MIXTURE), replace(machine(16), ram_gb_s=50.0)
    plan = make_plan(spec, hardware, options())
    size_bytes, larger = with_more_ram(spec, hardware, options(), plan)
    assert 55 * GIB < size_bytes < 62 * GIB and not larger.offloaded_bytes
    assert larger.decode_speed > 2 * plan.decode_speed
    assert with_more_ram(spec, machine(128), options(), make_plan(spec, machine(128), options())) is None
