"""`tonnage serve` with ranks, and what happens when one side dies."""

import os
import signal

import pytest

from tests.support.http_client import read_events, wait_until
from tests.support.server_process import ServerProcess

LONG = {"prompt": [5, 6, 7], "max_tokens": 1000, "ignore_eos": True}


def ranks_of(server):
    return sorted(set(server.pids()) - {server.process.pid})


def test_the_summed_peak_is_within_the_plan_and_a_killed_engine_leaves_no_rank(llama):
    with ServerProcess(llama.folder, "-tp", 2, "--max-num-seqs", 4) as server:
        client = server.client()
        client.json("/v1/completions", {"prompt": [list(range(n, n + 300)) * 3 for n in range(4)], "max_tokens": 50})
        report = client.json("/memory")
        assert report["measured"]["peak_host_bytes"] == pytest.approx(server.peak_bytes(), rel=0.02)
        assert server.peak_bytes() <= report["plan"]["host"]["peak_bytes"]
        assert len(ranks_of(server)) == 2
        server.process.kill()
        wait_until(lambda: not server.pids())


@pytest.mark.parametrize("busy", [True, False])
def test_a_killed_rank_fails_the_requests_and_ends_the_server(llama, busy):
    with ServerProcess(llama.folder, "-tp" if busy else "-pp", 2) as server:
        client = server.client()
        victim = ranks_of(server)[-1]
        cause = f"(process {victim}) was killed by SIGKILL"
        if busy:
            events = read_events(client.send("/v1/completions", LONG | {"stream": True, "n": 8}).getresponse())
            next(events)
        os.kill(victim, signal.SIGKILL)
        assert not busy or cause in str(list(events)[-2:])
        assert server.process.wait(60) == 1
        assert cause in server.log() and "Traceback" not in server.log() and not server.pids()
