"""The engine loop in a process of its own, which a server has beside a GPU. Here it is asked for by name."""

import logging
import os
import queue
import re
import signal
import sys
import time
from functools import partial

import psutil
import pytest

from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_core import FakeCore, counts
from tests.support.http_client import read_events, wait_until
from tests.support.planning import machine, model
from tests.support.processes import is_alive
from tests.support.server_process import ServerProcess
from tests.support.tiny_tokenizer import byte_level
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.options import Options
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.engine.loop.link import Start
from tonnage.engine.loop.loop_child import MAX_STEPS_AHEAD
from tonnage.engine.loop.loop_process import LoopProcess
from tonnage.engine.loop.messages import Add, LoopStopped
from tonnage.planner.ladder import make_plan

LONG = {"prompt": "one", "max_tokens": 4000, "ignore_eos": True, "stream": True, "n": 8}


def fake_core(tokenizer):
    logging.getLogger("tonnage").warning("Loading %d%%", 50)
    return FakeCore(counts, chunk_tokens=100_000)


def failing_core(error, tokenizer):
    raise error


def dying_core(tokenizer):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def loop():
    started = LoopProcess()
    yield started
    started.kill()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def loop_pid(server):
    (pid,) = (pid for pid in server.pids() if "tonnage.engine.loop.loop_child" in psutil.Process(pid).cmdline())
    return pid


def take_steps(messages, count):
    while count:
        count -= bool(messages.get(timeout=60).step_times)
    time.sleep(0.1)
    assert messages.empty()


def test_a_gpus_plan_counts_the_process_and_its_copy_of_the_requests():
    gpu, cpu = machine(gpus_gib=[24]), machine()
    process, thread = make_plan(model(), gpu, Options()), make_plan(model(), gpu, Options(engine_loop="thread"))
    assert process.loop_process and not thread.loop_process and not make_plan(model(), cpu, Options()).loop_process
    assert 100 * MIB < process.host.peak_bytes - thread.host.peak_bytes - thread.host.reserve_bytes < 130 * MIB
    assert process.devices == thread.devices


@pytest.mark.slow
def test_it_runs_ahead_by_some_small_steps_or_one_large_one_and_stops_unacknowledged(loop, caplog):
    messages = queue.SimpleQueue()
    assert loop.call(os.getpid) == loop.pids[0]
    loop.start(Start(byte_level, fake_core), messages.put)
    assert "Loading 50%" in caplog.text
    loop.send([Add(SequenceInput([5], 1000))])
    take_steps(messages, MAX_STEPS_AHEAD)
    loop.send([Add(SequenceInput([5] * 6000, 1000, Sampling(prompt_logprobs=20)))])
    for _ in range(MAX_STEPS_AHEAD):
        loop.acknowledge_step()
    take_steps(messages, 2)  # the one that was waiting, and the large one
    loop.stop()
    for thread in loop.threads():
        thread.join()
    assert [messages.get() for _ in range(messages.qsize())][-1] == LoopStopped("the engine has been shut down")
    assert not is_alive(loop.pids[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "kind", "words"),
    [
        (partial(failing_core, InputError("a tensor is missing", "model")), InputError, "a tensor is missing"),
        (partial(failing_core, queue.Full("a library's")), RuntimeError, "Full: a library's"),
        (dying_core, TonnageError, r"the engine's process \(\d+\) was killed by SIGKILL"),
    ],
)
def test_a_failed_load_is_raised_in_the_front_end(loop, load, kind, words):
    with pytest.raises(kind, match=words):
        loop.start(Start(byte_level, load), print)
    assert not is_alive(loop.pids[0])


@pytest.mark.slow
def test_the_replies_are_the_threads_and_the_memory_of_both_processes_is_within_the_plan(llama, monkeypatch):
    def replies(client):
        common = {"prompt": "one two", "max_tokens": 30, "seed": 1}
        bodies = [
            {"n": 2, "logprobs": 2, "prompt_logprobs": 3, "stop": list("aeiou"), "logit_bias": {"5": 1}},
            {"structured_outputs": {"regex": "[0-9]{9}"}},
        ]
        return [client.json("/v1/completions", common | body)["choices"] for body in bodies]

    with ServerProcess(llama) as server:
        expected = replies(server.client())
    monkeypatch.setenv("TONNAGE_ENGINE_LOOP", "process")
    with ServerProcess(llama) as server:
        client = server.client()
        assert replies(client) == expected and re.search(r"\d INFO Loaded .* of weights", server.log())
        report, metrics = client.json("/memory"), client.request("/metrics").content.decode()
        in_metrics = float(re.search(r"^tonnage:peak_host_bytes\S* (\S+)", metrics, re.MULTILINE)[1])
        assert [report["measured"]["peak_host_bytes"], in_metrics] == pytest.approx([server.peak_bytes()] * 2, rel=0.03)
        assert server.peak_bytes() <= report["plan"]["host"]["peak_bytes"]

        events = read_events(client.send("/v1/completions", LONG | {"max_tokens": 100}).getresponse())
        next(events)
        for pid in (loop_pid(server), server.process.pid):  # as systemd stops a service
            os.kill(pid, signal.SIGTERM)
        assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0 and not server.pids() and "Traceback" not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["loop", "server"])
def test_when_either_process_is_killed_nothing_is_left(llama, monkeypatch, victim):
    monkeypatch.setenv("TONNAGE_ENGINE_LOOP", "process")
    with ServerProcess(llama, command=(sys.executable, "-X", "importtime", "-m", "tonnage", "serve")) as server:
        client = server.client()
        assert not re.search(r"\| +(torch|tonnage\.runner\.runner)$", server.log(), re.MULTILINE)
        events = read_events(client.send("/v1/completions", LONG).getresponse())
        next(events)
        os.kill(loop_pid(server) if victim == "loop" else server.process.pid, signal.SIGKILL)
        if victim == "loop":
            assert "was killed by SIGKILL" in list(events)[-1]["error"]["message"]
            assert server.process.wait(60) == 1 and "Traceback" not in server.log()
        wait_until(lambda: not server.pids(), 60)
