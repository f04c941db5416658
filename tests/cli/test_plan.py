import io
import json
import re
import shlex
import subprocess
import sys

import pytest

import tonnage
from tests.support.planning import save_config
from tonnage.cli.command_line import read_command_line
from tonnage.cli.main import main
from tonnage.cli.parser import FlagParser
from tonnage.core.sizes import GIB


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_config(tmp_path / "llama", max_position_embeddings=131072)
    return "llama"


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(["plan", *map(str, words)]) == status
        shown = capsys.readouterr()
        return json.loads(shown.out) if "--json" in words else shown.out or shown.err

    return run


def test_python_returns_what_the_command_prints(model, run):
    printed = run(model, "--gpu", "2x4090", "--max-model-len", "64K", "--json")
    assert printed == tonnage.plan(model, gpu="rtx 4090", gpu_count=2, max_model_len="64K")
    assert printed["command"] == "tonnage serve llama --max-model-len 64K" and printed["resident_tokens"] == 65536


def test_the_report_has_a_bar_for_each_gpu_and_fits_80_columns(model, run):
    text = run(model, "--gpu", "4090", "--gpu-count", 2)
    assert re.findall(r"(?m)^GPU (\d) +░+█+▓▪▒+·* 1?\d+\.\d\d of 23.52 GiB$", text) == ["0", "1"]
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text and "estimate" in text


def test_idle_gpus_come_with_the_flags_that_use_them(model, run):
    flags = [model, "--gpu", "3090", "--gpu-count", 3, "--max-model-len", 8192]
    (option,) = run(*flags, "--json")["options"]
    assert "GPU 1-2    idle" in run(*flags)
    assert option["flags"] == ["--tensor-parallel-size", "1", "--pipeline-parallel-size", "3"]


def test_options_are_ranked_by_loss_and_each_fits_as_stated(tmp_path, run):
    flags = [save_config(tmp_path, torch_dtype="float32"), "--gpu", "A100-40GB", "--gpu-memory-utilization", 0.8]
    options = run(*flags, "--json")["options"]
    assert [option["flags"][0] for option in options] == [
        *("--gpu-memory-utilization", "--gpu-count"),
        *("--dtype", "--kv-cache-dtype", "--quantization", "--max-model-len"),
    ]
    for option in options:
        assert run(*flags, *option["flags"], "--json")["resident_tokens"] == option["resident_tokens"]
    share = float(options[0]["flags"][1])
    assert run(*flags, "--gpu-memory-utilization", f"{share - 0.01:.2f}", "--json")["resident_tokens"] < 32768


def test_requests_at_once_and_speeds_follow_from_the_sizes(model, run):
    plan = run(model, "--gpu", "4090", "--json")
    items, (short, resident, full) = plan["devices"][0]["items"], plan["decode_estimate"]
    assert [each["requests"] for each in plan["concurrency"]] == [items["kv_cache"] // n for n in (2**29, 2**32, 2**34)]
    assert 0.75 < short["tokens_per_second"] * (items["weights"] + 2**29) / 1008e9 < 0.86
    assert full["spills"] and not resident["spills"] and full["tokens_per_second"] < resident["tokens_per_second"] / 5


def test_a_token_reads_only_the_experts_that_it_chooses(tmp_path, run):
    sparse = save_config(tmp_path / "a", "MixtralForCausalLM", num_local_experts=8, num_experts_per_tok=2)
    dense = save_config(tmp_path / "b", intermediate_size=2 * 14336)
    speeds = [run(m, "--gpu", "H200", "--json")["decode_estimate"][0]["tokens_per_second"] for m in (sparse, dense)]
    assert speeds[0] == pytest.approx(speeds[1], rel=0.01)


@pytest.mark.slow
def test_all_gives_the_smallest_count_of_each_gpu(model, run):
    rows = run(model, "--gpu", "all", "--json")["gpus"]
    assert {row["count"] for row in rows} >= {1, 2, 3} and "RTX 4090" in run(model, "--gpu", "ALL")
    for row in rows[::12]:
        for count in range(1, row["count"] + 1):
            plan = tonnage.plan(model, gpu=row["name"], gpu_count=count)
            assert (plan["resident_tokens"] == 131072) == (count == row["count"])


def test_an_old_gpu_runs_fp16_and_an_unsupported_one_is_still_planned(model, run):
    t4, v100, amd = (run(model, "--gpu", name, "--json") for name in ("T4", "V100-32GB", "MI300X"))
    assert t4["model"]["dtype"] == t4["kv_cache"]["dtype"] == "fp16" and t4["command"] and "fp16" in t4["notes"][0]
    assert all(plan["fits"] and "cannot run" in plan["notes"][0] and not plan["command"] for plan in (v100, amd))


def test_all_counts_each_gpu_in_the_type_that_it_would_run(tmp_path, run):
    gemma = save_config(tmp_path, "Gemma2ForCausalLM", max_position_embeddings=4096)
    counts = {row["name"]: row["count"] for row in run(gemma, "--gpu", "all", "--json")["gpus"]}
    assert (counts["RTX 3090"], counts["Titan RTX"]) == (1, 2)


def test_cards_of_different_sizes_share_the_layers(model, run):
    plan = run(model, "--gpu", "4090,3060", "--pipeline-parallel-size", 2, "--json")
    assert [device["name"] for device in plan["devices"]] == ["RTX 4090", "RTX 3060 12GB"]
    assert plan["stages"][0]["layers"] > plan["stages"][1]["layers"] and plan["resident_tokens"] == 131072


def test_unified_memory_has_no_ram_behind_it(tmp_path, run):
    plan = run(save_config(tmp_path, num_hidden_layers=300), "--gpu", "DGX Spark", "--json")
    assert sum(plan["devices"][0]["items"].values()) + plan["host"]["peak_bytes"] < 120 * GIB
    assert plan["spill"]["weight_bytes"] and plan["spill"]["disk_bytes"] and not plan["spill"]["host_bytes"]


def opening(text):
    return " ".join(text.split("\n\n")[0].split())


@pytest.mark.parametrize("gpu", ["4090", "all", "1GiB"])
def test_a_model_that_cannot_run_is_said_so_first(tmp_path, run, gpu):
    folder = save_config(tmp_path, "NovelForCausalLM")
    text = opening(run(folder, "--gpu", gpu, status=int(gpu == "1GiB")))
    assert "cannot run this model, as it does not implement NovelForCausalLM" in text and "Fits" not in text


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--enable-auto-tool-choice --tool-call-parser novel", ["--tool-call-parser"]),
        ("--reasoning-parser novel --tokenizer-mode novel", ["--tokenizer-mode", "--reasoning-parser"]),
        ("--novel-switch --novel-list a b --novel-json.key 1", ["--novel-switch", "--novel-list", "--novel-json"]),
        ("--port http --allowed-origins *", ["--port", "--allowed-origins"]),
        ("--data-parallel-size 2 --ssl-keyfile k", ["--ssl-certfile", "--data-parallel-size"]),
        ("--config flags.yaml", ["--novel-key", "line 2: --reasoning-parser"]),
    ],
)
def test_a_flag_that_takes_no_memory_stops_no_plan(tmp_path, model, run, flags, named):
    (tmp_path / "flags.yaml").write_text("novel-key: 1\nreasoning-parser: novel\n")
    usual = [model, "--gpu", "4090", "--max-model-len", 8192]
    plan, text = run(*usual, *flags.split(), "--json"), opening(run(*usual, *flags.split()))
    assert plan["devices"] == run(*usual, "--json")["devices"] and plan["command"] is None
    assert all(name in line and line in text for name, line in zip(named, plan["obstacles"], strict=True))


def test_the_model_may_follow_an_unknown_switch(model, run):
    assert run("--gpu", "4090", "--json", "--novel-switch", model)["fits"]


def test_python_plans_past_a_parser_too(model):
    assert "--reasoning-parser" in tonnage.plan(model, gpu="4090", reasoning_parser="novel")["obstacles"][0]


def test_the_host_is_ample_unless_a_flag_limits_it(model, run):
    ample = run(model, "--gpu", "4090", "--json")
    limited = run(model, "--gpu", "4090", "--memory-limit", "6GiB", "--json")
    assert ample["spill"]["host_bytes"] >= 16 * GIB and not ample["spill"]["disk_bytes"]
    assert limited["host"]["peak_bytes"] <= 6 * GIB and limited["spill"]["disk_bytes"] > 12 * GIB


def test_the_command_quotes_names_and_hides_secrets(tmp_path, run):
    folder = save_config(tmp_path / "it's $(here)")
    flags = ["--hf-overrides", '{"rope_theta": 5}', "--no-enable-prefix-caching"]
    words = shlex.split(run(folder, "--gpu", "h100", *flags, "--api-key", "sesame", "--json")["command"])
    assert words == ["tonnage", "serve", folder, *flags, "--api-key", "${VLLM_API_KEY:?}"]


def test_serve_reads_the_command_as_plan_read_its_flags(model, run):
    flags = ["--allowed-origins", '["a", "b"]', "--allowed-methods", "[]", "--served-model-name", "x", "y"]
    command = shlex.split(run(model, "--gpu", "h100", *flags, "--json")["command"])
    planned, served = (read_command_line(FlagParser("serve", ""), words) for words in ([model, *flags], command[2:]))
    assert (served.engine, served.server) == (planned.engine, planned.server)


def test_the_command_spells_adapters_that_python_gave_as_objects(model, monkeypatch):
    monkeypatch.setattr("tonnage.config.engine_args.stated_rank", lambda files: 8)
    printed = tonnage.plan(model, gpu="h100", lora_modules=[tonnage.LoRARequest("a", 1, model)], hf_token=False)
    served = read_command_line(FlagParser("serve", ""), shlex.split(printed["command"])[2:])
    assert [(each.name, each.path) for each in served.engine.lora_modules] == [("a", model)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gpu-count", "2"], "add --gpu NAME"),
        (["--gpu", "4090", "--gpu-count", "0"], "from 1 to 128"),
        (["--gpu", "4090", "--gpu-count", "two"], "--gpu-count 'two'"),
        (["--gpu", "all", "--max-model-len", "auto"], "leave out"),
        (["--gpu", "T4", "--dtype", "bfloat16"], "use --dtype float16"),
        (["--gpu", ""], "empty"),
        (["--max-modle-len", "4096"], "did you mean --max-model-len"),
        (["--kv-cache-dtype", "novel", "--reasoning-parser", "novel"], "--kv-cache-dtype 'novel'"),
    ],
)
def test_bad_flags_are_named(model, run, words, message):
    assert message in run(model, *words, status=2)


class Stream(io.TextIOWrapper):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize(
    ("encoding", "terminal", "no_color"), [("utf-8", True, ""), ("utf-8", True, "1"), ("cp1252", False, "")]
)
def test_colour_and_blocks_only_where_they_show(model, monkeypatch, encoding, terminal, no_color):
    stream = Stream(io.BytesIO(), encoding)
    stream.is_terminal = terminal
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["plan", model, "--gpu", "h100"]) == 0
    shown = stream.buffer.getvalue().decode(encoding)
    assert ("\x1b[" in shown) == (terminal and not no_color) and ("####" in shown) == (encoding == "cp1252")


def test_nothing_heavy_is_imported(model):
    script = "import sys, tonnage; tonnage.plan('llama', gpu='4090'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "tonnage.planner.ladder" in loaded and not {"torch", "numpy", "huggingface_hub", "rich"} & set(loaded)
