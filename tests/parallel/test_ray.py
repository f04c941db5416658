"""A real Ray cluster of two nodes, on loopback."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.http_client import wait_until
from tests.support.processes import is_alive, listening_hosts
from tests.support.server_process import ServerProcess
from tonnage import LLM, SamplingParams
from tonnage.parallel.ray_actors import accept_engine
from tonnage.parallel.ray_cluster import use_assigned_gpus

pytestmark = pytest.mark.slow

RAY = ("--distributed-executor-backend", "ray")
# `ray start` would swap loopback for the machine's own address. This starts the same services.
CLUSTER = """if True:
    import signal
    from ray.cluster_utils import Cluster

    cluster = Cluster(True, head_node_args={"include_dashboard": False})
    cluster.add_node()
    print("Head at", cluster.address, flush=True)
    signal.pause()
"""
PROMPTS = [[5, 6, 7], list(range(10, 300))]


@pytest.fixture(scope="module")
def private_ray():
    """Keeps Ray on loopback and in a folder of its own, with a path short enough for its sockets."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {"USAGE_STATS_ENABLED": "0", "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AUTH_MODE": "token"}
        for name, value in (settings | {"TMPDIR": folder}).items():
            patch.setenv(f"RAY_{name}", value)
        patch.setenv("HOME", folder)
        yield patch


@pytest.fixture(scope="module")
def cluster(private_ray):
    with ServerProcess(command=(sys.executable, "-c", CLUSTER)) as services:
        try:
            private_ray.setenv("RAY_ADDRESS", services.wait_for(r"Head at (127\.0\.0\.1:\d+)")[1])
            yield services
        finally:
            for process in descendants(services):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def descendants(services):
    return psutil.Process(services.process.pid).children(recursive=True)


def actors_of(services):
    """Each one's process id, and that of its node."""
    found = {}
    for process in descendants(services):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ray::_Actor" in " ".join(process.cmdline()):
                found[process.pid] = process.ppid()
    return found


def test_ranks_on_two_nodes_give_the_tokens_of_one_and_end_with_their_engine(cluster, llama):
    llm = LLM(str(llama.folder))
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    expected = [
        output.outputs[0].token_ids for output in llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params)
    ]
    with ServerProcess(llama.folder, "-tp", 2, "-pp", 2, "--max-num-seqs", 2, *RAY) as server:
        client = server.client()
        body = {"prompt": PROMPTS, "temperature": 0, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
        assert [choice["token_ids"] for choice in client.json("/v1/completions", body)["choices"]] == expected
        report, actors = client.json("/memory"), actors_of(cluster)
        assert report["measured"]["peak_host_bytes"] <= report["plan"]["host"]["peak_bytes"]
        assert len(actors) == 4 and len(set(actors.values())) == 2 and listening_hosts(actors) == {"127.0.0.1"}
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, actors)), 60)


def test_a_killed_actor_ends_the_server(cluster, llama):
    with ServerProcess(llama.folder, "-pp", 2, *RAY) as server:
        server.client()
        actors = actors_of(cluster)
        os.kill(min(actors), signal.SIGKILL)
        assert server.process.wait(60) == 1 and "(on 127.0.0.1) has died" in server.log()
        wait_until(lambda: not any(map(is_alive, actors)), 60)


def test_a_missing_cluster_is_named(private_ray, llama, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{closed.getsockname()[1]}")
        with ServerProcess(llama.folder, *RAY) as server:
            assert server.process.wait(60) == 1
            assert f"cannot join a Ray cluster at {address}" in server.log() and server.log().count("\n") == 1


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r"pip install ray"):
        LLM(str(llama.folder), distributed_executor_backend="ray")


def test_an_actor_sees_only_the_gpu_that_ray_gave_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")  # as RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES leaves it
    monkeypatch.setattr("ray.get_gpu_ids", lambda: ["6"])
    use_assigned_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6"


def test_an_actor_takes_only_the_connection_that_knows_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as opened:
        for words in (b"guess!", b"sec", b"secret, and more"):
            caller = opened.enter_context(socket.create_connection(listener.getsockname()))
            caller.sendall(words)
            caller.shutdown(socket.SHUT_WR)
        with accept_engine(listener, b"secret") as connection:
            assert connection.recv(100) == b", and more"
