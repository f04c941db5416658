"""The memory side of a back end whose device is apart from the host, so that a missing send or fetch shows."""

import numpy as np

from tonnage.kernels.host_memory import allocate_host
from tonnage.kernels.interface import Mirror


class FarDevice:
    def mirror(self, size_bytes):
        return Mirror(allocate_host(size_bytes), np.zeros(size_bytes, np.uint8))

    def send(self, mirror, start, stop):
        mirror.device[start:stop] = mirror.host[start:stop]

    def fetch(self, mirror, start, stop):
        mirror.host[start:stop] = mirror.device[start:stop]

    def view(self, buffer, dtype):
        return buffer.view(dtype)
