import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import stat

import numpy as np
import pytest

from tonnage.core.errors import SpillError
from tonnage.core.sizes import MIB
from tonnage.kernels.host_memory import allocate_host
from tonnage.planner.hardware.linux import Machine
from tonnage.runner.offload.stores import SpillFile


@pytest.fixture
def data():
    buffer = allocate_host(MIB)
    buffer[:] = np.random.default_rng(0).integers(0, 256, MIB, np.uint8)
    return buffer


@pytest.fixture
def file(tmp_path):
    with contextlib.closing(SpillFile(tmp_path / "new/folder")) as opened:
        yield opened


def read(file, offset, size):
    file.read(offset, into := allocate_host(size))
    return into


def cached_pages(fd):
    with mmap.mmap(fd, 0) as mapping:
        flags = (ctypes.c_ubyte * (len(mapping) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapping)), flags) == 0
    return sum(flag & 1 for flag in flags)


def test_it_is_private_and_has_no_name(file, data, tmp_path):
    file.write(0, data)
    status, folder = os.fstat(file._fd), tmp_path / "new/folder"
    assert (status.st_nlink, stat.S_IMODE(status.st_mode), os.get_inheritable(file._fd)) == (0, 0o600, False)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and not list(folder.iterdir())


@pytest.mark.parametrize("direct", [True, False])
def test_it_stays_out_of_the_page_cache(tmp_path, data, monkeypatch, direct):
    if Machine().filesystem_of(tmp_path) not in ("ext4", "xfs", "btrfs"):
        pytest.skip("the temporary folder is not on a plain disk")

    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    if not direct:
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    with contextlib.closing(SpillFile(tmp_path)) as file:
        file.write(8192, data)
        assert np.array_equal(read(file, 8192, MIB), data)
        assert cached_pages(file._fd) == 0
    with open(tmp_path / "ordinary", "w+b", buffering=0) as ordinary:
        ordinary.write(data)
        assert cached_pages(ordinary.fileno()) > 0


def test_short_transfers_are_carried_on(file, data, monkeypatch):
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, parts, offset, real=real: real(fd, [parts[0][:65536]], offset))
    file.write(4096, data)
    assert np.array_equal(read(file, 4096, MIB), data)


def test_a_file_that_cannot_grow_keeps_what_it_has(file, data):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    file.write(0, data)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024 * MIB + 4096, limits[1]))
    try:
        with pytest.raises(SpillError, match=r"cannot write the spill file in .*new/folder: .*--kv-disk-dir"):
            file.write(1024 * MIB, data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(read(file, 0, MIB), data)


def test_a_read_past_the_end_is_an_error(file, data):
    file.write(0, data)
    with pytest.raises(SpillError, match="shorter than what was written"):
        read(file, 4096, MIB)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SpillError, match=r"cannot create the spill file in .*file/inside: Not a directory"):
        SpillFile(tmp_path / "file/inside")
