"""The memory side of a back end whose device is apart from the host, so that a missing copy shows."""

import numpy as np

from tonnage.kernels.host_memory import HostCopies, allocate_host
from tonnage.kernels.interface import StagedBuffer


class LateCopyStream:
    """Its copies are made as late as a GPU might make them, and it refuses one that could overtake the kernels."""

    def __init__(self):
        self._copies, self._follows = [], False

    def upload(self, target, source):
        assert self._follows, "kernels may still be using the buffer"
        self._copies.append((target, source))

    download = upload

    def wait_for_compute(self):
        self._follows = True

    def make_compute_wait(self):
        self.wait()
        self._follows = False

    def wait(self):
        while self._copies:
            target, source = self._copies.pop(0)
            target[:] = source


class FarDevice(HostCopies):
    def copy_stream(self):
        return LateCopyStream()

    def allocate_staged(self, size_bytes):
        return StagedBuffer(allocate_host(size_bytes), np.zeros(size_bytes, np.uint8))

    def send(self, staged, start, stop):
        staged.device[start:stop] = staged.host[start:stop]

    def view(self, buffer, dtype):
        return buffer.view(dtype)
