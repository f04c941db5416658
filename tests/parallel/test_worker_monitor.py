"""The watch over the ranks, with a thread in place of each rank."""

import socket
import threading
import time

import pytest

from tonnage.core.errors import EngineDeadError, InputError
from tonnage.parallel.channel import Channel, encode
from tonnage.parallel.worker_monitor import WorkerHandle, WorkerMonitor, rank_timeout_seconds


def monitor_of(heartbeats):
    """Of one rank, which sends these readings of its work clock, twenty for each timeout, and then answers."""
    ours, theirs = socket.socketpair()

    def be_rank():
        channel = Channel(theirs)
        for worked_ns in heartbeats:
            channel.send(encode("heartbeat", [worked_ns, 0]))
            time.sleep(0.05)
        channel.send(encode("output", "done"))
        channel.receive()
        channel.close()

    threading.Thread(target=be_rank, daemon=True).start()
    monitor = WorkerMonitor([WorkerHandle(ours, "here", "a thread", lambda: "was stopped")], 1, lambda _: None)
    monitor.started = True
    return monitor


@pytest.mark.slow
def test_a_slow_step_is_no_hang():
    monitor = monitor_of(range(40))
    assert monitor.receive(0) == "done"
    monitor.stop()


@pytest.mark.slow
def test_a_rank_that_lives_but_does_no_work_has_hung():
    with pytest.raises(EngineDeadError, match=r"rank 0 \(a thread\) has not finished its step"):
        monitor_of([5] * 400).receive(0)


@pytest.mark.parametrize("value", ["0", "soon", "1.5"])
def test_a_bad_timeout_is_named(monkeypatch, value):
    monkeypatch.setenv("TONNAGE_RANK_TIMEOUT", value)
    with pytest.raises(InputError, match="TONNAGE_RANK_TIMEOUT"):
        rank_timeout_seconds()
