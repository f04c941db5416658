import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tonnage
from tonnage.cli.main import main

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
TOO_SMALL = ["--kv-cache-memory-bytes", "4MiB", "--kv-disk-bytes", "0"]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


def test_the_version_is_the_packages(capsys):
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tonnage {declared.get('version', tonnage.__version__)}\n"


@pytest.mark.parametrize("command", ["serve", "plan", "chat"])
def test_help_lists_the_flags_that_work(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert "--memory-limit" in shown and "--block-size" not in shown and ("--port" in shown) == (command == "serve")
    assert "\nmemory:\n" in shown and "VALUE" not in shown


def test_plan_needs_only_the_config_and_takes_the_servers_flags(model, capsys):
    assert main(["plan", model, "--json", "--port", "1", "--max-model-len", "4k"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and plan["max_model_len"] == 4000


def test_a_plan_that_does_not_fit_exits_with_1_and_is_still_printed(model, capsys):
    assert main(["plan", model, "--json", *TOO_SMALL]) == 1
    assert json.loads(capsys.readouterr().out)["fits"] is False
    assert main(["chat", model, *TOO_SMALL]) == 1
    assert "does not fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["srve"], "no command 'srve'"),
        (["plan", "./no/such/folder"], "no/such/folder"),
        (["serve", "--nope"], "--nope"),
        (["--model", "m", "--nope"], "see `tonnage serve --help`"),
        (["org/model", "--nope"], "see `tonnage serve --help`"),
    ],
)
def test_bad_usage_is_one_line_and_exits_with_2(capsys, words, message):
    assert main(words) == 2
    shown = capsys.readouterr()
    assert message in shown.err and shown.err.count("\n") == 1 and not shown.out


@pytest.mark.parametrize(("redirect", "said"), [(">&-", ""), (">/dev/full", "tonnage: error: cannot write the output")])
def test_a_closed_or_full_stdout_gives_no_traceback(model, redirect, said):
    command = ["sh", "-c", f'"$0" -m tonnage plan "$1" {redirect}', sys.executable, model]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.rpartition(":")[0]) == (int(bool(said)), said)
