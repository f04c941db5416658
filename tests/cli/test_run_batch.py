"""`tonnage run-batch`, on a scripted core."""

import fcntl
import http.server
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest

from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_core import FakeCore, counts, fake_model
from tests.support.http_client import wait_until
from tonnage.cli.main import main
from tonnage.core.files.json_lines import read_lines
from tonnage.core.sizes import MIB
from tonnage.server.batch.runner import BatchRunner


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": [5, 6], "max_tokens": 2, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def requests(count):
    return "".join(f"{request(f'r{index}')}\n" for index in range(count))


class Batch:
    """An input file, an output file, and the command that goes from one to the other."""

    def __init__(self, folder, monkeypatch):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._monkeypatch = monkeypatch

    def run(self, *flags, core=None, **model):
        self.core = core or FakeCore()
        self._monkeypatch.setattr("tonnage.engine.startup.load.prepare_model", lambda _: fake_model(self.core, **model))
        return main(["run-batch", "--model", "fake", "-i", str(self.input), "-o", str(self.output), *map(str, flags)])

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def outcomes(self):
        return [(each["custom_id"], each["response"]["status_code"]) for each in self.results()]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    return Batch(tmp_path, monkeypatch)


def all_done(count):
    return [(f"r{index}", 200) for index in range(count)]


def test_results_are_the_routes_replies_in_the_order_of_the_requests(batch):
    slow = request("slow", prompt=[5], max_tokens=40, temperature=0)
    chat = request(7, "/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=2)
    large = request("large", prompt=[5] * 900, echo=True, logprobs=20, max_tokens=1)
    batch.input.write_text("\n".join([slow, chat, large]))
    assert batch.run("--api-key", "unused") == 0
    assert batch.outcomes() == [("slow", 200), (7, 200), ("large", 200)]
    bodies = [each["response"]["body"] for each in batch.results()]
    assert bodies[0]["usage"]["completion_tokens"] == 40 and bodies[1]["choices"][0]["message"]["content"]
    assert len(bodies[2]["choices"][0]["logprobs"]["tokens"]) == 901
    assert len({each["id"] for each in batch.results()}) == 3 and not any(each["error"] for each in batch.results())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_the_same_batch(batch, encoding):
    lines = [request("é\u2028"), request("b")]
    batch.input.write_text("\n".join(lines))
    assert batch.run() == 0
    before = batch.output.read_bytes()
    batch.input.write_text(f"\n{lines[0]}  \n \n\ufeff{lines[1]}\n{request('c')}\n\n", encoding, newline="\r\n")
    assert batch.run() == 0 and batch.output.read_bytes().startswith(before)
    assert batch.outcomes() == [("é\u2028", 200), ("b", 200), ("c", 200)]


def test_a_bad_line_fails_alone_and_is_named(batch, caplog):
    bad = [
        (request("cut")[:-9], "cut", 400, "not valid JSON"),
        ("[1]", None, 400, "not an object"),
        (request(3, "/v1/load_lora_adapter"), 3, 400, "its url"),
        (request("stream", prompt="a", stream=True), "stream", 400, "leave out stream"),
        (request("model", prompt="a", model="other"), "model", 404, "does not exist"),
        (request("long", prompt=[5] * 2000), "long", 400, "maximum context length"),
        (request("huge", prompt="a" * 2 * MIB), "huge", 413, "over the limit"),
        (request("embed", "/v1/embeddings", input="a"), "embed", 400, "embedding model"),
        (request("a\udce9"), None, 400, "UTF-8"),
        (request(None), None, 400, "needs a custom_id"),
    ]
    text = "\n".join([*(line for line, *_ in bad), "", request("good"), request("good")])
    batch.input.write_bytes(text.encode(errors="surrogateescape"))
    assert batch.run(reserve_bytes=16 * MIB) == 0
    assert batch.outcomes() == [*((name, status) for _, name, status, _ in bad), ("good", 200), ("good", 200)]
    for number, ((*_, reason), result) in enumerate(zip(bad, batch.results(), strict=False), 1):
        assert reason in result["error"]["message"] and result["error"]["line"] == number
        assert any(message.startswith(f"Line {number} ") and reason in message for message in caplog.messages)
    assert "the same custom_id as line" in caplog.text and "10 of the requests failed" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([json.loads(request("a"))], indent=1), "JSON array"),
        ('{"prompt": "a"}\n{"prompt": "b"}', "line 1: it is not an object with a body"),
    ],
)
def test_a_file_of_another_kind_is_refused_before_the_model_loads(batch, capsys, text, message):
    batch.input.write_text(text)
    assert batch.run() == 2 and message in capsys.readouterr().err and not batch.core.added


def test_a_full_queue_only_slows_the_batch(batch):
    batch.input.write_text(requests(40))
    assert batch.run(max_num_queued_reqs=3) == 0 and batch.outcomes() == all_done(40)


def test_a_line_that_never_has_room_does_not_slow_those_after_it(batch, monkeypatch):
    batch.input.write_text(request("many", prompt=[5] * 30_000) + "\n" + requests(80))
    attempt, in_flight = BatchRunner._attempt, []

    def counted(runner, job):
        in_flight[:] = [*in_flight, len(runner._running) + 1] if job.position else []  # since the bad line's last try
        return attempt(runner, job)

    monkeypatch.setattr(BatchRunner, "_attempt", counted)
    assert batch.run("--max-inflight", 8, reserve_bytes=16 * MIB) == 0
    assert batch.outcomes() == [("many", 413), *all_done(80)] and in_flight[:8] == [*range(1, 9)]


def test_only_a_window_of_requests_runs_ahead_of_a_slow_one(batch):
    batch.input.write_text(request("slow", prompt=[9], max_tokens=1000) + "\n" + requests(70))
    started_before_its_end = []

    def script(seq_input):
        for token in counts(seq_input):
            if list(seq_input.prompt) == [9]:
                started_before_its_end[:] = [len(core.added)]
            yield token

    core = FakeCore(script)
    assert batch.run("--max-inflight", 2, core=core) == 0
    assert started_before_its_end[0] <= 64 and batch.outcomes()[1:] == all_done(70)


def test_a_run_goes_on_from_wherever_its_file_was_cut(batch, caplog):
    batch.input.write_text(requests(3))
    batch.run()
    whole = batch.output.read_bytes()
    first = whole.index(b"\n") + 1
    for kept in (whole[:9], whole[:90], whole[:first], whole[:first] + b"\0" * 9, whole[:-1], whole):
        batch.output.write_bytes(kept)
        assert batch.run("--max-num-seqs", 2) == 0 and batch.outcomes() == all_done(3)
        assert len(batch.core.added) == 3 - kept.count(b"\n")
        assert batch.output.read_bytes().startswith(kept[: kept.rfind(b"\n") + 1])
        assert ("Nothing is left to run" in caplog.text) == (kept == whole)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda b: b.input.write_text(requests(3).replace("r1", "x")), (), "from the input's line 2 on"),
        (lambda b: b.input.write_text(requests(2)), (), "more results than the input has"),
        (lambda b: None, ("--quantization", "int8"), "another model, or of other flags"),
        (lambda b: None, ("--return-tokens-as-token-ids",), "another model, or of other flags"),
        (lambda b: b.output.write_text('{"id":"vllm-1","custom_id":"r0"}\n'), (), "something other than"),
        (lambda b: b.output.write_text("my notes"), (), "something other than"),
        (lambda b: b.output.write_text(b.output.read_text().replace("_v1_", "_v2_")), (), "another version"),
        (lambda b: (b.output.unlink(), b.output.hardlink_to(b.input)), (), "is the input file"),
    ],
)
def test_a_file_that_is_not_this_runs_is_left_as_it_is(batch, capsys, change, flags, message):
    batch.input.write_text(requests(3))
    batch.run()
    change(batch)
    before = batch.output.read_bytes()
    assert batch.run(*flags) == 2 and message in capsys.readouterr().err
    assert batch.output.read_bytes() == before


def test_two_runs_cannot_write_one_file(batch, capsys):
    batch.input.write_text(requests(1))
    with batch.output.open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert batch.run() == 2 and "another run is writing" in capsys.readouterr().err


def test_a_dead_engine_stops_the_run_and_leaves_its_requests_for_the_next(batch, capsys):
    batch.input.write_text(requests(4))

    def script(seq_input):
        if len(core.added) == 3:
            core.failure = RuntimeError("a kernel failed")
        return counts(seq_input)

    core = FakeCore(script)
    assert batch.run("--max-inflight", 1, core=core) == 1 and "2 results are kept" in capsys.readouterr().err
    assert batch.run() == 0 and batch.outcomes() == all_done(4)


def test_lines_are_read_in_bounded_memory(tmp_path):
    (tmp_path / "a").write_bytes(b"a" * 8 * MIB + b"\n\nb")
    tracemalloc.start()
    with (tmp_path / "a").open("rb") as file:
        lines = [(line.number, line.is_whole) for line in read_lines(file, "a", 1000)]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lines == [(1, False), (3, True)] and peak_bytes < MIB


def test_the_files_may_be_urls_and_results_outlive_a_failed_upload(batch, tmp_path, capsys):
    stored = {"/in?secret": requests(2).encode(), "/out?secret": b"of another run"}

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(stored[self.path])

        def do_PUT(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            exists = self.headers["If-None-Match"] == "*" and self.path in stored
            stored.update({} if exists else {self.path: content})
            self.send_response(412 if exists else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=(0.01,), daemon=True).start()
        batch.input, batch.output = (f"http://127.0.0.1:{store.server_port}{path}" for path in stored)
        assert batch.run("--output-tmp-dir", tmp_path) == 1
        said = capsys.readouterr().err
        assert "there is a file already" in said and "secret" not in said
        del stored["/out?secret"]
        assert batch.run("--output-tmp-dir", tmp_path) == 0 and not batch.core.added
        store.shutdown()
    assert stored["/out?secret"].count(b"\n") == 2 and list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_real_run_survives_a_full_disk_ctrl_c_and_sigkill(batch, tmp_path):
    count = 150
    batch.input.write_text("".join(f"{request(f'r{n}', prompt='a', ignore_eos=True)}\n" for n in range(count)))
    command = [sys.executable, "-m", "tonnage", "run-batch", "-i", batch.input, "-o", batch.output]
    command += ["--model", write_tiny_llama(tmp_path / "model"), "--max-inflight", "1"]
    options = {"stderr": subprocess.PIPE, "text": True, "env": {**os.environ, "TONNAGE_NUM_THREADS": "1"}}

    full = subprocess.run(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000,) * 2), **options)
    assert full.returncode == 1 and "the same command goes on" in full.stderr and "Traceback" not in full.stderr
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        lines = batch.output.read_bytes().count(b"\n")
        with subprocess.Popen(command, **options) as process:
            wait_until(lambda lines=lines: batch.output.read_bytes().count(b"\n") > lines, 120)
            process.send_signal(number)
            assert "Traceback" not in process.communicate()[1] and process.returncode in (status, 0)
    assert subprocess.run(command, **options).returncode == 0 and batch.outcomes() == all_done(count)
