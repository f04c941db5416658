"""`tonnage bench serve`, against our own server on a scripted core, and against a plainer one."""

import contextlib
import http.server
import json
import random
import statistics
import threading
from array import array

import pytest

from tests.server.conftest import _serving
from tests.support.fake_core import FakeCore, fake_engine
from tests.support.tiny_tokenizer import byte_level, save_tokenizer
from tonnage.cli.bench.args import BenchArgs
from tonnage.cli.bench.load import Outcome, arrival_times
from tonnage.cli.bench.report import summarize
from tonnage.cli.main import main


@pytest.fixture
def bench(tmp_path):
    """Returns the saved result."""

    def run(port, *flags, status=0):
        saving = ["--save-result", "--save-detailed", "--result-dir", tmp_path / "new", "--result-filename", "r.json"]
        assert main([*map(str, ["bench", "serve", "--port", port, *saving, *flags])]) == status
        return json.loads((tmp_path / "new/r.json").read_text())

    return run


@contextlib.contextmanager
def plain_server(*replies):
    """Answers each POST with the next list of events, and has no list of models. Yields its port and the bodies."""
    bodies, remaining = [], iter(replies)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in next(remaining):
                data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
                self.wfile.write(f": comment\r\ndata:{data}\r\n\r\n".encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port, bodies
        server.shutdown()


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def test_random_prompts_have_their_lengths_and_share_only_their_prefix(bench, tmp_path, capsys):
    save_tokenizer(tmp_path)
    core = FakeCore(step_seconds=0.002)
    shape = ["--num-prompts", 6, "--random-input-len", 20, "--random-prefix-len", 5, "--random-output-len", 4]
    with _serving(fake_engine(core), api_key=["k"]) as client:
        flags = ["--tokenizer", tmp_path, "--header", "authorization=Bearer k", "--max-concurrency", 2]
        result = bench(client.port, *shape, *flags, "--num-warmups", 1, "--metric-percentiles", "50,99.9")
    assert (result["completed"], result["input_lens"], result["total_output_tokens"]) == (6, [25] * 6, 24)
    assert result["max_concurrent_requests"] <= 2 and 0 < result["p50_ttft_ms"] <= result["p99.9_ttft_ms"]
    warmup, *prompts = [tuple(each.prompt) for each in core.added]
    assert len(set(prompts)) == 6 and len({prompt[:6] for prompt in prompts}) == 1 and warmup not in prompts
    assert "(TTFT)" in capsys.readouterr().out and result["model_id"] == "fake"


def test_a_file_of_prompts_is_read_as_windows_saves_it_and_a_refused_one_fails_alone(bench, tmp_path, caplog):
    lines = [{"prompt": "one", "output_tokens": 2.0}, {"prompt": " two" * 2000, "output_tokens": 1}]
    (tmp_path / "p").write_text("\n\n".join(map(json.dumps, lines)), "utf-8-sig", newline="\r\n")
    core = FakeCore()
    with _serving(fake_engine(core)) as client:
        flags = ["--dataset-path", tmp_path / "p", "--custom-output-len", -1, "--num-prompts", 3, "--disable-shuffle"]
        result = bench(client.port, *flags, "--backend", "openai-chat", "--skip-tokenizer-init")
    assert (result["completed"], result["failed"], result["output_lens"]) == (2, 1, [2, 0, 2])
    assert "1 failed: the server answered 400" in caplog.text and "one" in byte_level().decode(core.added[0].prompt)


def test_sharegpts_conversations_give_a_prompt_and_a_length(bench, tmp_path):
    save_tokenizer(tmp_path)
    chats = [[" one" * 5, " two" * 7], [" one", " two" * 7], [" one" * 5]]
    (tmp_path / "s").write_text(json.dumps([{"conversations": [{"value": text} for text in chat]} for chat in chats]))
    with _serving(fake_engine()) as client:
        flags = ["--dataset-name", "sharegpt", "--dataset-path", tmp_path / "s", "--no-oversample"]
        assert bench(client.port, *flags, "--tokenizer", tmp_path)["output_lens"] == [7]


def test_another_servers_stream_is_read_and_its_failures_are_counted(bench):
    good = [delta(role="assistant"), delta(content="a\u2028"), delta(reasoning_content="b"), delta("stop"), "[DONE]"]
    failing = ([delta(content="a")], [delta(content="a"), {"error": {"message": "no\x1b[2J"}}], ["<html>"])
    with plain_server(good, *failing) as (port, bodies):
        flags = ["--model", "m", "--skip-tokenizer-init", "--num-prompts", 4, "--max-concurrency", 1, "--top-p", 0.5]
        result = bench(port, *flags, "--endpoint", "/v1/chat/completions", "--no-ignore-eos", "--input-len", 9)
    assert (result["output_lens"], result["generated_texts"][0]) == ([2, 0, 0, 0], "a\u2028b")
    assert result["errors"][1:3] == ["the reply was cut short", "the reply failed: no?[2J"] and result["errors"][3]
    assert bodies[0]["top_p"] == 0.5 and not {"ignore_eos", "temperature"} & bodies[0].keys()
    assert len(bodies[0]["messages"][0]["content"].split()) == 9


def test_a_test_in_which_nothing_succeeds_exits_with_1(bench):
    with _serving(fake_engine()) as client:
        assert bench(client.port, "--model", "x", "--skip-tokenizer-init", "--num-prompts", 2, status=1)["failed"] == 2


def test_the_figures_follow_from_the_tokens_times():
    outcomes = [
        Outcome(10, 5, sent_at=0, token_times=array("d", [0.1, 0.2, 0.5])),  # one event had several tokens
        Outcome(20, 1, sent_at=0.4, token_times=array("d", [0.7])),
        Outcome(30, error="refused"),
    ]
    result = summarize(BenchArgs(percentile_metrics="ttft,tpot,itl,e2el", goodput=["ttft:200"]), outcomes, 2)
    expected = {"completed": 2, "failed": 1, "total_input_tokens": 30, "output_throughput": 3, "request_goodput": 0.5}
    expected |= {"total_token_throughput": 18, "max_concurrent_requests": 2, "mean_ttft_ms": 200, "p99_ttft_ms": 298}
    expected |= {"mean_tpot_ms": 100, "median_itl_ms": 200, "std_itl_ms": 100, "mean_e2el_ms": 400}
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("burstiness", "spread"), [(1, 1), (4, 0.5), (float("inf"), 0)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, spread):
    times = arrival_times(2000, 10, burstiness, random.Random(0))
    gaps = [10 * (later - earlier) for earlier, later in zip(times, times[1:], strict=False)]  # noqa: RUF007
    assert times[-1] == pytest.approx(200) and statistics.stdev(gaps) == pytest.approx(spread, abs=0.07)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--request-rate", "nan"], "--request-rate must be more than 0"),
        (["--metric-percentiles", "101"], "from 0 to 100"),
        (["--goodput", "itl:5"], "--goodput takes"),
        (["--dataset-name", "custom"], "needs a --dataset-path"),
        (["--header", "a=\n1\n2"], "cannot carry"),
        (["--dataset-path", "FILE"], "line 2: it should be like"),
        (["--dataset-path", "FILE", "--save-result", "--result-filename", "FILE"], "is the dataset"),
    ],
)
def test_a_mistake_is_named_before_a_request_is_sent(tmp_path, capsys, flags, message):
    (tmp_path / "p").write_text('{"prompt": "a"}\n{"text": "b"}')
    with plain_server() as (port, bodies):
        flags = [str(tmp_path / "p") if word == "FILE" else word for word in flags]
        assert main(["bench", "serve", "--port", str(port), "--model", "m", "--skip-tokenizer-init", *flags]) == 2
    assert message in capsys.readouterr().err and not bodies
