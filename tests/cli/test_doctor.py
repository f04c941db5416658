import gzip
import json
import shlex
import subprocess
import sys

import pytest

from tests.support.logs import BLOCKS, FAILURES, header, too_few_tokens
from tests.support.planning import save_config
from tonnage.cli.main import main


@pytest.fixture
def run(tmp_path, capsys):
    def run(data, *flags, status=0):
        (tmp_path / "log").write_bytes(data if isinstance(data, bytes) else data.encode())
        assert main(["doctor", str(tmp_path / "log"), *flags]) == status
        shown = capsys.readouterr()
        return json.loads(shown.out) if "--json" in flags else shown.out or shown.err

    return run


def failing(model):
    return header("0.6.3", model) + BLOCKS + too_few_tokens(32768, 24000)


def test_a_pipe_is_read_with_the_local_config_and_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tonnage", "doctor", "-", "--gpu", "3090", "--json"]
    done = subprocess.run(command, input=failing(save_config(tmp_path)), capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    assert (answer["schema"], answer["engine"], answer["version"]) == (1, "vllm", "0.6.3")
    assert "Serves all 32,768" in answer["findings"][0]["fixes"][-1]["effect"]
    assert "tonnage.doctor" in done.stderr and "torch" not in done.stderr and "huggingface" not in done.stderr


def test_a_rotated_log_reads_like_a_plain_one(run):
    assert run(gzip.compress(failing("m").encode())) == run(failing("m"))


def test_reports_fit_80_columns(run):
    for log, _, _ in FAILURES.values():
        assert max(map(len, run(log.replace("org/", "")).splitlines())) <= 80


@pytest.mark.parametrize(
    ("model", "word"),
    [
        ("m; touch x $(id) `id`", "m; touch x $(id) `id`"),
        ("--api-key=x", "./--api-key=x"),
        ("m\x1b\x07\x9b\u202e", "m????"),
    ],
)
def test_a_name_from_the_log_stays_one_harmless_word(run, model, word):
    command = run(failing(model), "--json")["findings"][0]["fixes"][-1]["command"]
    assert shlex.split(command) == ["tonnage", "serve", word]
    assert run(failing(model)).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", [], "is empty"),
        (gzip.compress(b"a log" * 100)[:-10], [], "cannot read"),
        (b"log", ["--gpu", "a100"], "could mean"),
        (b"log", ["--gpu-count", "0"], "from 1 to"),
        (b"log", ["--model", "./none/here"], "no folder"),
    ],
    ids=["empty", "cut", "gpu", "count", "model"],
)
def test_bad_input_is_named(run, data, flags, message):
    assert message in run(data, *flags, status=2)
