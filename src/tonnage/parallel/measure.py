"""Measures what CUDA and NCCL take of each GPU, with trial ranks that load no weight and then exit."""

from tonnage.parallel.executor import introduce
from tonnage.parallel.start import start_workers
from tonnage.parallel.worker import RankMemory, WorkerSetup
from tonnage.parallel.worker_monitor import WorkerMonitor, rank_timeout_seconds


def measure_ranks(setup: WorkerSetup) -> list[RankMemory]:
    """By rank, for the layout of the setup's plan."""
    timeout_seconds = rank_timeout_seconds()
    workers = start_workers(setup)
    monitor = WorkerMonitor(workers, timeout_seconds, advance=lambda _: None)
    try:
        return [RankMemory(*answer) for answer in introduce(monitor, range(len(workers)))]
    finally:
        monitor.stop()
