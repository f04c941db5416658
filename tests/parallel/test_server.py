"""`tonnage serve` with ranks, and what happens when one side dies."""

import os
import signal

import psutil
import pytest

from tests.support.http_client import read_events, wait_until
from tests.support.server_process import ServerProcess

pytestmark = pytest.mark.slow

LONG = {"prompt": [5, 6, 7], "max_tokens": 1000, "ignore_eos": True}


def ranks_of(server):
    return sorted(set(server.pids()) - {server.process.pid})


def shared_memory_of(pids):
    paths = {mapping.path for pid in pids for mapping in psutil.Process(pid).memory_maps()}
    return {path for path in paths if path.startswith("/dev/shm/")}


def kill_a_rank(server):
    """Returns what the server should say of it."""
    victim = ranks_of(server)[-1]
    os.kill(victim, signal.SIGKILL)
    return f"(process {victim}) was killed by SIGKILL"


def assert_ends_for(server, cause):
    assert server.process.wait(60) == 1
    assert cause in server.log() and "Traceback" not in server.log() and not server.pids()


def test_the_summed_peak_is_within_the_plan_and_a_killed_rank_ends_an_idle_server(llama):
    with ServerProcess(llama.folder, "-tp", 2, "--max-num-seqs", 4) as server:
        client = server.client()
        client.json("/v1/completions", {"prompt": [list(range(n, n + 300)) * 3 for n in range(4)], "max_tokens": 50})
        report = client.json("/memory")
        assert report["measured"]["peak_host_bytes"] == pytest.approx(server.peak_bytes(), rel=0.02)
        assert server.peak_bytes() <= report["plan"]["host"]["peak_bytes"]
        assert len(ranks_of(server)) == 2
        assert_ends_for(server, kill_a_rank(server))


def test_a_killed_rank_fails_the_requests_and_ends_the_server(llama):
    with ServerProcess(llama.folder, "-tp", 2) as server:
        events = read_events(server.client().send("/v1/completions", LONG | {"stream": True, "n": 8}).getresponse())
        next(events)
        cause = kill_a_rank(server)
        assert cause in str(list(events)[-2:])
        assert_ends_for(server, cause)


@pytest.mark.parametrize("is_serving", [False, True], ids=["loading", "serving"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_a_signal_to_the_server_alone_leaves_no_rank_shared_memory_or_file(llama, tmp_path, number, is_serving):
    flags = ("-tp", 2, "--cpu-offload-gb", 1, "--kv-disk-dir", tmp_path, "--drain-timeout", 0)
    with ServerProcess(llama.folder, *flags) as server:
        if is_serving:
            events = read_events(server.client().send("/v1/completions", LONG | {"stream": True, "n": 8}).getresponse())
            next(events)
        else:  # a rank that has begun its pulse still has torch to import
            wait_until(lambda: sum(psutil.Process(pid).num_threads() > 2 for pid in ranks_of(server)) == 2, 120)
        segments = shared_memory_of(server.pids())
        server.process.send_signal(number)
        assert server.process.wait(60) == (0 if number == signal.SIGTERM else -number)
        wait_until(lambda: not server.pids(), 30)
        assert ("Serving" in server.log()) == is_serving and "Traceback" not in server.log()
    assert not any(map(os.path.exists, segments)) and not any(tmp_path.iterdir())
