"""The process: what it checks before the load, and how it ends."""

import contextlib
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from http.client import HTTPSConnection

import pytest

from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_server import COMMAND, ENDLESS_PROMPT, FATAL_PROMPT
from tests.support.http_client import Client, read_events
from tests.support.server_process import ServerProcess
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import TonnageError
from tonnage.server.http.listener import listen, tls_context

pytestmark = pytest.mark.slow


def start_stream(client, max_tokens):
    connection = client.send("/v1/completions", {"prompt": "one", "max_tokens": max_tokens, "stream": True})
    events = read_events(connection.getresponse())
    next(events)
    return events


def test_sigterm_finishes_short_requests_fails_long_ones_and_exits_0():
    with ServerProcess("--drain-timeout", 1.5, command=COMMAND) as server:
        client = server.client()
        long, short = start_stream(client, 1000), start_stream(client, 25)
        server.process.terminate()
        assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
        with pytest.raises(ConnectionRefusedError):
            client.connect()
        assert list(long)[-1]["error"]["code"] == 503
        assert server.process.wait(10) == 0 and "Traceback" not in server.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_the_load_exits_at_once_and_removes_the_socket(tmp_path, number):
    with ServerProcess("--load-seconds", 60, "--uds", tmp_path / "s", command=COMMAND) as server:
        server.wait_for("Loading")
        server.process.send_signal(number)
        assert server.process.wait(5) == 0 and "Traceback" not in server.log()
    assert list(tmp_path.iterdir()) == []


def test_a_step_that_never_ends_does_not_hold_up_the_exit():
    with ServerProcess("--drain-timeout", 0, command=COMMAND) as server:
        connection = server.client().send("/v1/completions", {"prompt": ENDLESS_PROMPT})
        server.wait_for("Stuck")
        server.process.terminate()
        assert server.process.wait(15) == 0
        connection.close()


def test_a_log_that_nobody_reads_stops_neither_requests_nor_the_exit():
    command = [*COMMAND, "--port", "0", "--enable-log-requests"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1]))
            for _ in range(40):
                assert client.request("/" + "a" * 30000).status == 404
            process.terminate()
            assert process.wait(15) == 0
        finally:
            process.kill()


def test_at_the_limit_of_open_files_silent_connections_are_closed_and_the_log_says_so():
    command = ("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *COMMAND)
    with ServerProcess(command=command) as server, contextlib.ExitStack() as stack:
        client = server.client()
        for _ in range(200):
            stack.enter_context(client.connect())
        assert client.request("/v1/completions", {"prompt": "one", "max_tokens": 1}).status == 200
        server.wait_for("limit of 128 open files")


def test_a_dead_engine_fails_requests_and_health_and_the_process():
    with ServerProcess(command=COMMAND) as server:
        client = server.client()
        events = start_stream(client, 1000)
        assert client.request("/v1/completions", {"prompt": FATAL_PROMPT}).status == 503
        assert client.request("/health").status == 503
        assert "a kernel failed" in list(events)[-1]["error"]["message"]
        assert server.process.wait(10) == 1


def test_a_busy_port_is_one_line_before_the_model_is_looked_at():
    with listen(ServerArgs(port=0)) as taken:
        port = taken.getsockname()[1]
        with ServerProcess("./no/such/model", "--port", port) as server:
            assert server.process.wait(30) == 1
            (line,) = server.log().splitlines()
    assert f"127.0.0.1:{port}" in line and "--port" in line


def test_a_text_model_answers_without_the_code_of_other_models_or_of_the_docs(tmp_path):
    command = (sys.executable, "-X", "importtime", "-m", "tonnage", "serve")
    with ServerProcess(write_tiny_llama(tmp_path), command=command) as server:
        server.client().json("/v1/completions", {"prompt": "one", "max_tokens": 1})
        imported = re.findall(r"^import time:.*\| +(\S+)$", server.log(), re.MULTILINE)
    unwanted = r"(fastapi|torch|tonnage\.(speech|vision|planner\.speech|(engine|server)\.(pooling|image_intake))).*"
    assert (
        "tonnage.server.routes.completions" in imported
        and [name for name in imported if re.fullmatch(unwanted, name)] == []
    )


def test_a_stale_unix_socket_is_replaced_but_a_live_one_or_a_file_is_not(tmp_path):
    options = ServerArgs(uds=str(tmp_path / "s"))
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(options.uds)
    with listen(options), pytest.raises(TonnageError, match="--uds"), listen(options):
        pass
    (tmp_path / "s").write_text("precious")
    with pytest.raises(TonnageError, match="--uds"), listen(options):
        pass
    assert (tmp_path / "s").read_text() == "precious"


def test_bad_tls_files_name_their_flag(tmp_path):
    options = ServerArgs(ssl_certfile=str(tmp_path / "cert.pem"))
    with pytest.raises(TonnageError, match=r"--ssl-certfile .*cert\.pem is not a readable file"):
        tls_context(options)
    (tmp_path / "cert.pem").write_text("not a certificate")
    with pytest.raises(TonnageError, match="must be a PEM certificate"):
        tls_context(options)


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not on PATH")
def test_https_serves_a_large_reply(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with ServerProcess("--ssl-keyfile", key, "--ssl-certfile", certificate, command=COMMAND) as server:
        trust = ssl.create_default_context(cafile=certificate)
        connection = HTTPSConnection("127.0.0.1", server.client().port, context=trust, timeout=30)
        body = f'{{"prompt": {[5] * 1000}, "echo": true, "logprobs": 20, "stream": true}}'
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        assert list(read_events(connection.getresponse()))[-1]["choices"][0]["finish_reason"] == "length"
