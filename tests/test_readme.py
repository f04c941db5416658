"""What the README shows is what happens."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support.server_process import ServerProcess

README = (Path(__file__).parents[1] / "README.md").read_text()
GLM_4_9B = {
    "architectures": ["ChatGLMModel"],
    "torch_dtype": "bfloat16",
    "num_layers": 40,
    "hidden_size": 4096,
    "ffn_hidden_size": 13696,
    "num_attention_heads": 32,
    "kv_channels": 128,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "padded_vocab_size": 151552,
    "seq_length": 131072,
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True).stdout


def test_the_plan_is_real_output(tmp_path):
    command, _, shown = blocks("console")[0].partition("\n")
    _, _, *words = command.split()
    (tmp_path / words[1]).mkdir()
    (tmp_path / words[1] / "config.json").write_text(json.dumps(GLM_4_9B))
    assert python("-m", "tonnage", *words, cwd=tmp_path) == shown


def test_the_client_gets_an_answer():
    with ServerProcess("HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        assert "Paris" in python("-c", blocks("python")[0].replace(":8000", f":{server.client().port}"))


def test_the_script_runs():
    assert "Paris" in python("-c", blocks("python")[1])
