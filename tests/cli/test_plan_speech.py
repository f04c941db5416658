import json
import subprocess
import sys

import pytest

import tonnage
from tests.support.tiny_whisper import save_config
from tonnage.cli.main import main
from tonnage.core.errors import InputError
from tonnage.core.sizes import MIB

LARGE = {"vocab_size": 51866, "d_model": 1280, "num_mel_bins": 128, "max_target_positions": 448}
for stack in ("encoder", "decoder"):
    LARGE |= {f"{stack}_layers": 32, f"{stack}_attention_heads": 20, f"{stack}_ffn_dim": 5120}


def test_a_config_alone_gives_a_plan_without_torch(tmp_path):
    script = (
        "import sys; from tonnage.cli.main import main; main(sys.argv[1:]); assert not {'torch', 'av'} & {*sys.modules}"
    )
    command = [sys.executable, "-c", script, "plan", save_config(tmp_path, **LARGE), "--gpu", "4090", "--json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert plan["fits"] and plan["model"]["parameters"] == 1_543_490_560  # whisper-large-v3's
    assert sum(plan["devices"][0]["items"].values()) <= plan["devices"][0]["budget_bytes"]
    assert all(gpu["count"] == 1 for gpu in tonnage.plan(str(tmp_path), gpu="all", dtype="half")["gpus"])


def test_less_memory_runs_fewer_windows_and_then_refuses_with_flags_that_work(tmp_path, capsys):
    model, counts = save_config(tmp_path, **LARGE), []
    for limit in range(12, 8, -1):
        plan = tonnage.plan(model, gpu="4090", gpu_memory_limit=f"{limit}GiB")
        assert plan["fits"] and plan["decisions"][0]["rung"] == "fewer_windows"
        assert sum(plan["devices"][0]["items"].values()) <= limit * 1024 * MIB
        counts.append(plan["concurrency"][0]["requests"])
    assert counts == sorted(set(counts), reverse=True)

    flags = ["plan", model, "--gpu", "4090", "--gpu-memory-limit", "5GiB", "--memory-limit"]
    assert main([*flags, "8GiB"]) == 1 and "--dtype float16" in capsys.readouterr().out
    assert main([*flags, "8GiB", "--dtype", "float16"]) == 0
    assert main([*flags, "1GiB", "--dtype", "float16"]) == 1
    offered = capsys.readouterr().out.rpartition("--memory-limit")[2].split()[0]
    assert main([*flags, offered, "--dtype", "float16"]) == 0


@pytest.mark.parametrize(
    "flag",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"enable_lora": True},
        {"runner": "pooling"},
        {"max_model_len": 4096},
    ],
    ids=str,
)
def test_flags_that_cannot_apply_are_refused_by_name(tmp_path, flag):
    with pytest.raises(InputError, match="--" + next(iter(flag)).replace("_", "-")):
        tonnage.plan(save_config(tmp_path), **flag)
