"""The collectives between ranks, through torch.distributed: gloo on CPUs, and NCCL on GPUs."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tonnage.kernels.interface import Tensor
from tonnage.planner.plan import Parallel

_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
# The engine notices a CPU that has stopped working, so a slow one may take as long as it likes. The wait for a GPU
# that has stopped looks like work, and only NCCL's own watchdog ends it.
_TIMEOUTS = {"gloo": timedelta(days=7), "nccl": timedelta(minutes=10)}
_SIOCGIFADDR = 0x8915  # fills a `struct ifreq`, which has the IPv4 address in bytes 20 to 24


def rendezvous(host: str, port: int, listener: socket.socket | None) -> TCPStore:
    """Joins the store through which the ranks find each other.

    The first rank brings the socket that listens there. Left to itself, torch would listen on every address.
    """
    first, descriptor = listener is not None, listener.detach() if listener else None
    return TCPStore(
        host, port, is_master=first, timeout=_RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor
    )


class TorchCommunicator:
    """A `Communicator` on torch.distributed: all-reduce and broadcast within a stage, and sends between any ranks."""

    def __init__(self, store: TCPStore, rank: int, parallel: Parallel, host: str, gpu: int | None) -> None:
        """`host` is the address at which the others reach this rank."""
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if ipaddress.ip_address(host).is_loopback:
                os.environ[name] = "lo"
            elif interface := _interface_of(host):
                os.environ.setdefault(name, interface)
        backend, device = ("gloo", None) if gpu is None else ("nccl", torch.device("cuda", gpu))
        if device:
            torch.cuda.set_device(device)
        else:  # gloo's threads inherit this. On busy cores, they then spend less time spinning for each other.
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        timeout = _TIMEOUTS[backend]
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=parallel.ranks, timeout=timeout, device_id=device
        )
        self._device, self._first = device, rank - rank % parallel.tensor
        # Each group has NCCL buffers of its own. A lone stage is the whole world, and a stage of one rank sums nothing.
        self._stage, self._is_alone = None, parallel.tensor == 1
        if parallel.tensor > 1 and parallel.pipeline > 1:
            firsts = range(0, parallel.ranks, parallel.tensor)
            stages = [list(range(first, first + parallel.tensor)) for first in firsts]
            groups = [distributed.new_group(ranks, timeout) for ranks in stages]  # every rank must make every group
            self._stage = groups[rank // parallel.tensor]

    def on_scratch(self, size_bytes: int, work: Callable[[Tensor], None]) -> None:
        """Run exchanges on a buffer of zeros, wait for them, and give its memory back."""
        work(torch.zeros(size_bytes // 4, dtype=torch.float32, device=self._device))
        if self._device:
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()

    def all_reduce(self, x: Tensor) -> None:
        if not self._is_alone:
            distributed.all_reduce(torch.as_tensor(x), group=self._stage)

    def broadcast(self, x: Tensor) -> None:
        if not self._is_alone:
            distributed.broadcast(torch.as_tensor(x), self._first, group=self._stage)

    def send(self, x: Tensor, rank: int) -> None:
        distributed.send(torch.as_tensor(x), rank)

    def receive(self, x: Tensor, rank: int) -> None:
        distributed.recv(torch.as_tensor(x), rank)


def _interface_of(host: str) -> str | None:
    """By default gloo binds the address of the machine's name, which often is one that no other machine can reach."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                if socket.inet_ntoa(answer[20:24]) == host:
                    return name
    return None
