"""The stores behind the device: a file that has no name, and a buffer in host RAM."""

import errno
import fcntl
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Protocol

from tonnage.core.errors import SpillError
from tonnage.kernels.interface import CopyStream, HostBytes, StagedBuffer


class Store(Protocol):
    """A tier behind the device. It saves the device side of a staged buffer; the stream's copy may end after the call.

    Offsets, lengths and addresses are multiples of DISK_ALIGN_BYTES. Failures raise SpillError.
    """

    def read(self, offset: int, into: StagedBuffer, stream: CopyStream) -> None: ...

    def write(self, offset: int, data: StagedBuffer, stream: CopyStream) -> None: ...

    def close(self) -> None: ...


class HostStore:
    """A store in host RAM. It is pinned, so a staged buffer's host side is not needed."""

    def __init__(self, memory: HostBytes) -> None:
        self._memory = memory

    def read(self, offset: int, into: StagedBuffer, stream: CopyStream) -> None:
        stream.upload(into.device, self._memory[offset : offset + len(into.host)])

    def write(self, offset: int, data: StagedBuffer, stream: CopyStream) -> None:
        stream.download(self._memory[offset : offset + len(data.host)], data.device)

    def close(self) -> None:
        del self._memory


class DiskStore:
    """A store on disk. Its bytes pass through a staged buffer's host side."""

    def __init__(self, folder: Path) -> None:
        self._file = SpillFile(folder)

    def read(self, offset: int, into: StagedBuffer, stream: CopyStream) -> None:
        stream.wait()  # the last upload may still be reading the host side
        self._file.read(offset, into.host)
        stream.upload(into.device, into.host)

    def write(self, offset: int, data: StagedBuffer, stream: CopyStream) -> None:
        stream.download(data.host, data.device)
        stream.wait()
        self._file.write(offset, data.host)

    def close(self) -> None:
        self._file.close()


class DirectFile:
    """An open file that bypasses the page cache, which would keep in memory what went to disk for lack of it."""

    def __init__(self, file: IO[bytes], described: str) -> None:
        """It takes the file over. Messages call it `described`."""
        self._file, self._described = file, described
        self._fd = self._file.fileno()
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, fcntl.fcntl(self._fd, fcntl.F_GETFL) | os.O_DIRECT)
            self._direct = True
        except OSError:  # some file systems refuse; there, pages are dropped from the cache after each use
            self._direct = False

    def read(self, offset: int, into: HostBytes) -> None:
        self._transfer("read", os.preadv, offset, into)

    def write(self, offset: int, data: HostBytes) -> None:
        self._transfer("write", os.pwritev, offset, data)

    def close(self) -> None:
        self._file.close()

    def _transfer(
        self, verb: str, call: Callable[[int, Sequence[memoryview], int], int], offset: int, data: HostBytes
    ) -> None:
        try:
            done = 0
            while done < len(data):
                count = call(self._fd, [data[done:].data], offset + done)
                if count == 0:
                    raise OSError(errno.EIO, "it is shorter than what was written")
                done += count
            if not self._direct:
                os.fdatasync(self._fd)
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise disk_failure(verb, self._described, error) from None


class SpillFile(DirectFile):
    """A temporary file, private and unlinked from birth, so the kernel frees it however the process ends."""

    def __init__(self, folder: Path) -> None:
        described = f"the spill file in {folder}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lives as long as the engine)
        except OSError as error:
            raise disk_failure("create", described, error) from None
        super().__init__(file, described)


def disk_failure(verb: str, described: str, error: OSError) -> SpillError:
    advice = "free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "check that disk and folder"
    return SpillError(
        f"cannot {verb} {described}: {error.strerror}; {advice}, or choose another disk with --kv-disk-dir"
    )
