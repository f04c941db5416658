"""The memory and the file descriptors that all connections share. Silent ones give way to new ones."""

import logging
import resource
import time
from collections.abc import Callable

from tonnage.core.budget import Lease, Reserve
from tonnage.core.errors import OverloadedError
from tonnage.core.sizes import MIB

logger = logging.getLogger("tonnage")

Evict = Callable[[], None]  # closes a connection, and also stands for it

_SPARE_BYTES = 1 * MIB  # so that health checks and a proper 429 get through when the reserve is full
_WAITING_SHARE = 4  # connections that wait for their clients hold at most a quarter of the reserve
_OTHER_FILES = 256  # weights, spill files, pipes, fetches, and connections that are closing
_WARNING_SECONDS = 10


class ConnectionRoom:
    """Accounts for the open connections, and chooses which to evict. For the event loop's thread alone."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve
        self._spare = Reserve(reserve.lease(_SPARE_BYTES).amount)
        self._max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = max(self._max_files - _OTHER_FILES, self._max_files // 2)
        self._connections = 0
        self._waiting: dict[Evict, int] = {}  # the bytes of each, with the one that has been silent longest first
        self._waiting_bytes = 0
        self._next_warning = 0.0

    def enter(self) -> bool:
        """Count a new connection. Returns whether there is a file descriptor for it to keep."""
        self._connections += 1
        if self._connections <= self._max_connections:
            return True
        self._warn(f"Connections are near the limit of {self._max_files:,} open files: raise it with `ulimit -n`")
        return self._evict_one()

    def leave(self) -> None:
        self._connections -= 1

    def lease(self, amount: int) -> Lease:
        try:
            return self._reserve.lease(amount)
        except OverloadedError:
            return self._spare.lease(amount)

    def start_waiting(self, evict: Evict, held_bytes: int) -> None:
        """It is this client's turn to send, and it has just been heard from."""
        self.stop_waiting(evict)
        limit_bytes = self._reserve.capacity_bytes // _WAITING_SHARE
        while self._waiting_bytes + held_bytes > limit_bytes and self._evict_one():
            self._warn("Too many connections are silent: closing the oldest")
        self._waiting[evict] = held_bytes
        self._waiting_bytes += held_bytes

    def stop_waiting(self, evict: Evict) -> None:
        self._waiting_bytes -= self._waiting.pop(evict, 0)

    def _evict_one(self) -> bool:
        evict = next(iter(self._waiting), None)
        if evict is not None:
            self.stop_waiting(evict)
            evict()
        return evict is not None

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            logger.warning("%s", message)
