import functools
import html
import io
import json
import random
import re
import textwrap
import tracemalloc

import pytest

from tests.support.logs import (
    BLOCKS,
    FAILURES,
    HEALTHY,
    OOM,
    SGLANG,
    WEIGHTS,
    frame,
    header,
    read,
    too_few_gib,
    too_few_tokens,
)
from tonnage.doctor.diagnose import diagnose
from tonnage.doctor.log import events, lines

INFO = "INFO 04-15 00:05:58 [worker.py:267] "
PREFIXES = [
    "INFO 02-26 09:54:05 worker.py:267] ",
    f"vllm-1  | 2026-06-28T06:11:52.685300953Z \x1b[1;36m(Worker_TP0 pid=77)\x1b[0;0m {INFO}",
    "May 16 15:11:15 box vllm[12]: ^[[0;36m(APIServer pid=1)^[[0;0m [rank0]: ",
    "2026-05-20 00:55:15,994 xinference.core.worker 155 ERROR    ",
    "[2026-02-24T20:21:58Z] #033[2m(RayWorkerWrapper pid=5, ip=10.0.0.2)#033[0m ",
    "> [2025-07-02 07:41:58 DP0 TP0] ",
]


def each_line(log, change):
    return "".join(f"{change(line)}\n" for line in log.splitlines())


def hard_wrapped(log, width):
    return each_line(log, lambda line: "\n".join(line[i : i + width] for i in range(0, len(line), width)))


DAMAGE = {
    **{prefix: lambda log, prefix=prefix: each_line(log, lambda line: prefix + line) for prefix in PREFIXES},
    "clean": lambda log: log,
    "PowerShell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda log: log.encode("utf-16-be"),
    "GBK prose": lambda log: f"\u542f\u52a8\u5931\u8d25\n```\n{log}```\n\u8c22\u8c22".encode("gbk"),
    "Docker's JSON": lambda log: each_line(log, lambda line: json.dumps({"log": f"{INFO}{line}\n", "time": "2026"})),
    "one JSON string": lambda log: json.dumps({"output": f"\n{log}"}),
    "HTML": html.escape,
    "Markdown": lambda log: log.replace("`", "").replace("# ", "").replace("'s ", "\u2019s "),
    "wrapped at spaces": lambda log: each_line(
        log, lambda line: textwrap.fill(line, 60, initial_indent=INFO, subsequent_indent=INFO, break_long_words=False)
    ),
    "repeated": lambda log: log + log,
    "error first": lambda log: log.splitlines(keepends=True)[-1] + log,
    "after a healthy start": lambda log: HEALTHY + log if "engine (v" in log else log,
}
read_once = functools.cache(read)


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_every_failure_is_read_however_it_was_pasted(damage):
    for name, (log, kind, figures) in FAILURES.items():
        diagnosis = read(DAMAGE[damage](log))
        assert [finding.kind for finding in diagnosis.findings][:1] == [kind], name
        assert diagnosis.findings[0].figures.items() >= figures.items() and diagnosis.findings[0].fixes, name
        assert (diagnosis.model, diagnosis.version) == (read_once(log).model, read_once(log).version), name
    assert not read(DAMAGE[damage](HEALTHY)).findings


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v0", "v1", "busy", "loading"])
def test_a_line_may_be_wrapped_anywhere(name):
    log = FAILURES[name][0]
    for width in range(30, 100):
        assert read(hard_wrapped(log, width)) == read_once(log), width


def test_a_log_may_run_backwards():
    log = FAILURES["v0"][0]
    assert read("".join(reversed(log.splitlines(keepends=True)))) == read(log)


def test_numbers_may_have_separators_and_are_not_joined_to_the_next_line():
    log = "# GPU blocks: 1,500, # CPU blocks: 682\n17 | " + too_few_tokens("131 072", "24.000")
    figures = read(log.replace("17 | ", "17:1 ")).findings[0].figures
    assert figures == {"max_model_len": 131072, "kv_tokens": 24000, "gpu_blocks": 1500, "cpu_blocks": 682}


def test_the_smallest_rank_counts():
    log = "".join(too_few_gib(32768, "4.00", available) for available in ("3.10", "2.90", "3.00"))
    assert read(log).findings[0].figures["kv_available_gib"] == 2.9


def test_the_latest_of_several_starts_comes_first():
    diagnosis = read(FAILURES["v0"][0] + header("0.10.1", model="org/other") + OOM + HEALTHY)
    assert [finding.kind for finding in diagnosis.findings] == ["oom_loading_weights", "context_exceeds_kv"]
    assert diagnosis.model == "org/other" and "later start" in diagnosis.notes[0]


@pytest.mark.parametrize(
    "log",
    [
        '    raise ValueError("No available memory for the cache blocks. "\n',
        "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}\n",
        "NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)\nEOFError\n",
        "resource_tracker: There appear to be 1 leaked shared_memory objects to clean up at shutdown\n",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block\n",
        SGLANG + "Exception: Capture cuda graph failed: no kernel image is available\n",
    ],
)
def test_a_symptom_alone_is_no_finding_and_is_told_what_to_look_for(log):
    diagnosis = read(log)
    assert not diagnosis.findings and "Model loading took" in diagnosis.notes[-1]


@pytest.mark.parametrize(
    ("line", "model"),
    [
        (header("0.6.3", "/root/.cache/huggingface/hub/models--org--name-7B/snapshots/abc"), "org/name-7B"),
        (header("0.6.3", "/mnt/.cache/modelscope/hub/org/Llama-3___1-8B"), "org/Llama-3.1-8B"),
        ("non-default args: {'model_tag': 'org/a', 'max_model_len': 9}\n", "org/a"),
        ("$ vllm serve org/b \\\n  --max-model-len 32K\n", "org/b"),
        ("python -m vllm.entrypoints.openai.api_server --model=org/c\n", "org/c"),
        ("Starting to load model /models/d...\n", "/models/d"),
    ],
)
def test_the_model_is_found_wherever_it_is_named(line, model):
    assert read(line + too_few_tokens(9, 8)).model == model


def test_prose_around_a_log_adds_no_finding():
    log = FAILURES["v0"][0]
    assert read(f"vllm serve dies: CUDA out of memory?\n{log}It also says Killed.") == read(log)


@pytest.mark.slow
def test_a_message_may_lie_across_two_pieces(monkeypatch):
    log, filler = FAILURES["v0"][0], "GET /health 200 OK\n" * 2000
    monkeypatch.setattr(events, "_ALWAYS_READ_CHARACTERS", 0)
    for cut in range(1, len(log), 23):
        monkeypatch.setattr(lines, "_PIECE_BYTES", len(filler) + cut)
        assert read(filler + hard_wrapped(log, 70) + filler * 2) == read(log), cut


@pytest.mark.slow
@pytest.mark.parametrize("filler", [f"{INFO}GET /health 200 OK\n", "9" * 50 + " memory"])
def test_memory_does_not_grow_with_the_log(filler):
    log = io.BytesIO((header("0.6.3") + BLOCKS + filler * 100_000 + "\n" + too_few_tokens(32768, 24000)).encode())
    tracemalloc.start()
    try:
        assert diagnose(log).findings[0].figures["gpu_blocks"] == 1500
        assert tracemalloc.get_traced_memory()[1] < len(log.getbuffer()) * 0.8
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_any_figures_give_an_answer():
    chance, logs = random.Random(0), [log for log, _, _ in FAILURES.values()]
    for _ in range(400):
        words = "".join(chance.sample(logs, 2)).split(" ")
        for index in (index for index, word in enumerate(words) if word[:2].strip("(").isdigit() or "=" in word):
            if chance.random() < 0.3:
                figure = chance.choice(["0", "-1", "0.0", "1", "9" * 17, "1.2.3"])
                words[index] = re.sub(r"[\d.]*\d", figure, words[index])
        diagnosis = read(" ".join(words))
        assert diagnosis.to_text() and json.dumps(diagnosis.to_json(), allow_nan=False)


TITLE = too_few_tokens(131072, 50000)
SHARDS = "".join(f"Loading safetensors checkpoint shards: {n}0% Completed\n" for n in range(3))
POST = "Starting to load model /models/mine...\n" + SHARDS + BLOCKS + frame("initialize_cache") + TITLE


@pytest.mark.parametrize("heading", ["", "ann commented on Mar 6, 2024\n"])
def test_a_title_hides_nothing_of_the_log_below_it(heading):
    assert read(TITLE + heading + POST).findings == read(POST).findings
    assert read(TITLE + heading + POST).model == "/models/mine"
    assert read(OOM + heading + SHARDS + WEIGHTS + OOM).findings[0].kind == "oom_profiling"


@pytest.mark.parametrize(
    "reply",
    [
        "bob commented on Mar 7, 2024\n",
        "**bob** commented:\n",
        "author:\tbob\nassociation:\tnone\n",
        "## Comment 1\n",
        "I have the same problem:\n",
    ],
)
@pytest.mark.parametrize("post", [POST, frame("initialize_cache") + TITLE, TITLE], ids=["log", "traceback", "error"])
def test_a_commenters_model_is_not_the_posters(post, reply):
    for theirs in ("vllm serve org/other\n", FAILURES["v0"][0], BLOCKS + too_few_tokens(4096, 3000)):
        thread = read(post + reply + theirs)
        assert (thread.model, thread.findings) == (read(post).model, read(post).findings)


def test_a_command_that_cannot_have_failed_so_is_not_the_posters():
    assert read(TITLE + "vllm serve org/other --max-model-len 4096\n").model is None
    assert read(TITLE + "vllm serve org/mine --max-model-len 131072\n").model == "org/mine"
