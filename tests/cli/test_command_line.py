import shlex

import pytest

from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.core.errors import InputError


def read(line):
    return read_command_line(FlagParser("serve", ""), shlex.split(line))


@pytest.mark.parametrize(
    ("line", "name", "expected"),
    [
        ("--model m", "model", "m"),
        ("m --max_model_len=32k", "max_model_len", 32000),
        ("--max-model-len -1 m", "max_model_len", "auto"),
        ("m --kv-cache-memory 1G", "kv_cache_memory_bytes", 2**30),
        ("m --cpu-offload 2", "cpu_offload_gb", 2),
        ("m --reasoning qwen3", "reasoning_parser", "qwen3"),
        ("m --distributed ray --data-parallel 1", "distributed_executor_backend", "ray"),
        ("m --async --moe triton", "async_scheduling", True),
        ("m --device-memory-utilization .5", "gpu_memory_utilization", 0.5),
        ("m --served-model-name a_b c --seed 1", "served_model_name", ["a_b", "c"]),
        ("m --no-enable-prefix-caching", "enable_prefix_caching", False),
        ("m --disable-prefix-caching", "enable_prefix_caching", False),
        ("m --enable-prefix-caching=False", "enable_prefix_caching", False),
        ("--enable_prefix_caching false m", "enable_prefix_caching", False),
        ("--trust-remote-code m", "trust_remote_code", True),
        ("m -tp=1 -O3 -cc.mode=3 --enable-chunked-prefill=False --device cpu", "optimization_level", "3"),
        ("--hf-overrides.a 1 -- m", "hf_overrides", {"a": 1}),
        ("""m --hf-overrides.a 1 --hf-overrides '{"b": 2}' """, "hf_overrides", {"a": 1, "b": 2}),
        ("m --chat-template '{{ a_b }} --x_y'", "chat_template", "{{ a_b }} --x_y"),
        (
            """m --hf-overrides '{"a": 1}' --hf-overrides.b_c.d 2 --hf_overrides.e=x --hf-overrides.f+ 1,y""",
            "hf_overrides",
            {"a": 1, "b_c": {"d": 2}, "e": "x", "f": [1, "y"]},
        ),
    ],
)
def test_vllms_spellings(line, name, expected):
    engine = read(line).engine
    assert (engine.model, getattr(engine, name)) == ("m", expected)


def test_the_last_of_a_repeated_flag_wins_with_a_warning(caplog):
    assert read("m --port 1 --port=2").server.port == 2
    assert "--port" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("m n", "unrecognized arguments: n"),
        ("m --max-model-length 5", "did you mean --max-model-len?"),
        ("m --max-num 5", "could mean --max-num-"),
        ("m --max-model-len", "expected one argument"),
        ("m --enforce-eager=maybe", "takes true or false"),
        ("m --hf-overrides.a", "needs a value"),
        ("m -dp 2", "--data-parallel-size '2' is not supported"),
        ("m --enable-lora --lora-modules a=b c", "write each like name=path"),
        ("m --port http", "--port 'http': it should be a whole number"),
        ("m --config nowhere.yaml", "cannot read nowhere.yaml"),
    ],
)
def test_mistakes_get_one_line(line, message):
    with pytest.raises(InputError) as caught:
        read(line)
    assert message in str(caught.value) and "\n" not in str(caught.value)


CONFIG = """\
# a comment
model: from-file
served-model-name: [1.10, café]
max_model_len: 8K
port:\u00a09000
api-key: 0123
enable_prefix_caching: false
trust-remote-code: yes
tensor-parallel-size: 2
revision: null
lora-modules: []
allowed-origins: ["*"]
hf-overrides:
  rope_theta: 1e6
---
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_sets_flags_and_the_command_line_wins(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    _, engine, server = read(f"--config={tmp_path}/c.yaml --port 1 -tp 1")
    assert (engine.model, engine.served_model_name, engine.max_model_len) == ("from-file", ["1.10", "café"], 8192)
    assert (engine.enable_prefix_caching, engine.trust_remote_code, engine.revision) == (False, True, None)
    assert engine.hf_overrides == {"rope_theta": 1e6}
    assert (server.port, server.api_key, server.allowed_origins) == (1, ["0123"], ["*"])
    assert read(f"m --config {tmp_path}/c.yaml -tp 1").engine.model == "m"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nmax-modle-len: 5", "line 2: there is no flag --max-modle-len"),
        ("seed: 1\nmemory-limit: lots", "line 2: --memory-limit 'lots'"),
        ("seed: 1\nport: 70000", "line 2: --port must be"),
        ("seed: 1\n\tport: 2", "line 2: not valid YAML.*not tabs"),
        ("config: other.yaml", "line 1: --config cannot be set"),
        ("hf-overrides: {a: !!python/name:os.getcwd }", "line 1: not valid YAML"),
        ("seed: 1\napi-key: #s3cret", "line 2: --api-key has no value"),
        ("api-key: []", "line 1: --api-key has no value"),
        ("seed: 1\n---\napi-key: k", "line 3: a second YAML document"),
        ("--seed 1", "one `flag: value` on each line"),
    ],
)
def test_a_mistake_in_the_file_is_given_with_its_line(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        read(f"m --config {tmp_path}/c.yaml")
