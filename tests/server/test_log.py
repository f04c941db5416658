"""What an operator reads: the log's format, its line of statistics, the reasons for refusals, and HTTP metrics."""

import dataclasses
import json
import logging
import re
import subprocess
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.fake_server import COMMAND
from tests.support.http_client import Client, wait_until
from tests.support.server_process import ServerProcess
from tonnage.config.log_settings import configure_log
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError
from tonnage.core.sequences import DraftTotals
from tonnage.core.sizes import MIB
from tonnage.server.serving.stats_log import StatsLog

HELLO = {"prompt": [5, 6, 7], "max_tokens": 2}


def test_the_line_of_statistics_shows_each_interval_that_had_work(caplog):
    caplog.set_level(logging.INFO, "tonnage")
    stats, steps, metrics = FakeCore().stats(), {}, SimpleNamespace(generation_tokens=0)
    log = StatsLog(SimpleNamespace(stats=lambda: stats, step_sizes=lambda: steps), metrics, 10, now=0)
    log.tick(10)
    steps, metrics.generation_tokens = {500: 2, 2: 30}, 50
    device = dataclasses.replace(stats.tiers[0], used_bytes=stats.tiers[0].capacity_bytes // 4)
    work = {"running": 2, "waiting": 3, "spilled": 1, "tiers": (device,), "spill_written_bytes_total": 3 * MIB}
    work |= {"prefix_queried_tokens_total": 200, "prefix_hit_tokens_total": 50, "drafted": DraftTotals(5, 15, 5)}
    stats = dataclasses.replace(stats, **work)
    log.tick(19)
    assert caplog.messages == []
    log.tick(20)
    stats = dataclasses.replace(stats, running=0, waiting=0, spilled=0)
    log.tick(30)
    assert caplog.messages == [
        "Prompt 100.0 tokens/s, generation 5.0 tokens/s; running 2, waiting 3; KV cache: device 25.0%; "
        "prefix cache hits 25.0%; spilled 1, with 3.0 MiB written and 0 KiB read"
    ]


def test_a_server_logs_statistics_unless_told_not_to(serve, caplog):
    caplog.set_level(logging.INFO, "tonnage")
    quiet = serve(fake_engine(FakeCore(step_seconds=0.01), disable_log_stats=True), stats_interval_seconds=0.01)
    quiet.json("/v1/completions", {**HELLO, "max_tokens": 30})
    assert "tokens/s" not in caplog.text
    serve(stats_interval_seconds=0.01).json("/v1/completions", HELLO)
    wait_until(lambda: "tokens/s" in caplog.text)


def test_each_refusal_is_logged_once_with_its_reason_on_one_line(serve, caplog):
    caplog.set_level(logging.INFO, "tonnage")
    client = serve(fake_engine(max_num_queued_reqs=1))
    client.request("/v1/completions", {**HELLO, "temperature": -1})
    client.request("/v1/completions", {**HELLO, "messages": 1, "\n\x1b[2J": 1, "model": "a\nINFO b"})
    client.request("/" + "a" * 40000)
    first, second, third = [message for message in caplog.messages if message.startswith("Answering")]
    assert "400: temperature" in first and "404" in second and second.isprintable() and "431" in third


def test_probes_can_be_kept_out_of_the_access_log(serve, caplog):
    client = serve(disable_access_log_for_endpoints="/health, /ping", root_path="/llm")
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        for path in ("/health", "/llm/ping", "/version"):
            client.request(path)
    assert re.findall(r"GET (\S+)", caplog.text) == ["/version"]


def test_http_requests_are_counted_by_route_and_prometheus_needs_no_key_if_the_flag_says_so(serve):
    assert serve(api_key=["k"]).request("/metrics").status == 401
    stranger = serve(api_key=["k"], public_metrics=True)
    client = Client(stranger.port, {"Authorization": "Bearer k"})
    assert stranger.request("/v1/completions", HELLO).status == 401
    for path, body in [("/v1/completions", HELLO), ("/v1/completions", {}), ("/v1/models/a", None), ("/health", None)]:
        client.request(path, body)
    families = text_string_to_metric_families(stranger.request("/metrics").content.decode())
    samples = [sample for family in families for sample in family.samples]
    counts = {
        (each.labels["handler"], each.labels["status"]): each.value
        for each in samples
        if each.name == "http_requests_total"
    }
    assert counts == {
        ("none", "4xx"): 1,
        ("/v1/completions", "2xx"): 1,
        ("/v1/completions", "4xx"): 1,
        ("/v1/models/{name:path}", "4xx"): 1,
    }
    assert "process_resident_memory_bytes" in {each.name for each in samples}


@pytest.mark.parametrize("content", ["{", '{"version": 1, "handlers": {"a": {"class": "no.Such"}}}', '{"loggers": 1}'])
def test_a_bad_logging_config_is_named(tmp_path, content, monkeypatch):
    monkeypatch.setattr("logging.config._clearExistingHandlers", lambda: None)  # which would close pytest's
    monkeypatch.setattr(logging.getLogger("tonnage"), "handlers", [])
    (tmp_path / "log.json").write_text(content)
    with pytest.raises(InputError, match=r"log\.json"):
        configure_log(ServerArgs(log_config_file=tmp_path / "log.json"))


@pytest.mark.slow
def test_lines_have_a_time_and_a_level_as_text_or_as_json():
    with ServerProcess(command=COMMAND) as server:
        server.client().request("/version")
        server.wait_for(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO .*GET /version")
    with ServerProcess("--logging-config", '{"formatter": "json"}', command=COMMAND) as server:
        assert json.loads(server.wait_for(r".*Serving.*\n")[0])["levelname"] == "INFO"


@pytest.mark.slow
def test_a_config_written_for_vllm_shapes_the_log_which_still_never_blocks(tmp_path):
    formatter = {"class": "vllm.logging_utils.NewLineFormatter", "format": "[%(fileinfo)s] %(message)s"}
    handler = {"class": "logging.StreamHandler", "formatter": "vllm", "stream": "ext://sys.stdout"}
    config = {"version": 1, "formatters": {"vllm": formatter}, "handlers": {"out": handler}}
    config["loggers"] = {"vllm": {"handlers": ["out"], "level": "INFO", "propagate": False}}
    (tmp_path / "log.json").write_text(json.dumps(config))
    command = [*COMMAND, "--port", "0", "--log-config-file", tmp_path / "log.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if "Serving" in line)
            assert line.startswith("[run.py] Serving")
            client = Client(int(re.search(r"127\.0\.0\.1:(\d+)", line)[1]))
            for _ in range(10):
                assert client.request("/" + "a" * 30000).status == 404
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
