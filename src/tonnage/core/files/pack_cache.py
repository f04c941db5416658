"""The pack cache: files of packed experts that outlive a run, in the folder `experts` of the disk tier.

A file's name is `v<version>-<checkpoint's place>-<checkpoint's state>-<contents>`, so it is never changed, only made
and deleted. It gets that name once it is whole and on the disk. Its writer holds an exclusive lock and its readers
shared ones, which the kernel drops however they end. Any file can be deleted at any time: readers keep it open.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from io import FileIO
from pathlib import Path

from tonnage.core.files.pack_folder import pack_files, pack_folder
from tonnage.core.sizes import GIB

VERSION = 1
_PARTIAL = ".partial"
_WAIT_SECONDS = 0.05
# Other checkpoints' files are deleted when nobody has opened them for this long, or to keep this much of the disk free.
_MAX_IDLE_SECONDS, _SPARE_BYTES = 30 * 24 * 3600, 8 * GIB


class PackCache:
    """One checkpoint's files in the cache. Its methods raise `OSError`."""

    def __init__(self, disk_folder: Path, stamps: Mapping[Path, object]) -> None:
        """`stamps` has, for each of the checkpoint's files, a value that changes whenever the file does."""
        self.folder = pack_folder(disk_folder)
        paths = sorted(stamps, key=os.path.abspath)
        self._place = _digest([os.path.abspath(path) for path in paths])
        self._prefix = f"v{VERSION}-{self._place}-{_digest([stamps[path] for path in paths])}-"

    def open(self, contents: object, size_bytes: int) -> FileIO | None:
        """The file, if it is there and whole. `contents` is all else that its bytes depend on."""
        try:
            file = FileIO(self._path(contents))
        except FileNotFoundError:
            return None
        if os.fstat(file.fileno()).st_size != size_bytes:
            file.close()
            return None
        _lock(file, fcntl.LOCK_SH)
        with contextlib.suppress(OSError):
            os.utime(file.fileno())  # the least recently opened are deleted first
        return file

    def create(self, contents: object, size_bytes: int, write: Callable[[FileIO], None]) -> FileIO:
        """Have `write` fill the file. If another process is doing that, wait for it and take its result."""
        path = self._path(contents)
        partial = path.with_name(path.name + _PARTIAL)
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        while not (whole := self.open(contents, size_bytes)):
            with FileIO(os.open(partial, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
                # Waiting for the lock itself could last: once the file has its name, its readers lock it too.
                if not (_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) and _is_named(file, partial)):
                    time.sleep(_WAIT_SECONDS)
                    continue
                try:
                    if whole := self.open(contents, size_bytes):
                        return whole
                    file.truncate(size_bytes)
                    write(file)
                    os.fsync(file.fileno())
                    # If it was deleted meanwhile, this run can still read it, but the name may be another writer's.
                    if _is_named(file, partial):
                        with contextlib.suppress(FileNotFoundError):
                            partial.rename(path)
                finally:
                    if _is_named(file, partial):
                        partial.unlink(missing_ok=True)
                _lock(file, fcntl.LOCK_UN)
                return self.open(contents, size_bytes) or FileIO(os.dup(file.fileno()))
        return whole

    def make_room(self, wanted_bytes: int) -> None:
        """Delete what is of no more use; and while less than this is free, the least recently used files.

        Those that a process has open are left alone. This checkpoint's go last, as its other ranks may yet open them.
        """
        files = pack_files(self.folder)
        for path in sorted(files, key=lambda path: (self._is_own(path), files[path].st_mtime_ns)):
            is_dead, free_bytes = path.suffix == _PARTIAL, shutil.disk_usage(self.folder).free
            if not self._is_own(path):
                is_outdated = f"-{self._place}-" in path.name
                is_dead = is_dead or is_outdated or time.time() - files[path].st_mtime > _MAX_IDLE_SECONDS
                free_bytes -= _SPARE_BYTES
            if is_dead or free_bytes < wanted_bytes:
                with contextlib.suppress(OSError), FileIO(path, "r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_named(file, path):
                        path.unlink()

    def _is_own(self, path: Path) -> bool:
        return path.name.startswith(self._prefix)

    def _path(self, contents: object) -> Path:
        return self.folder / (self._prefix + _digest(contents))


def _lock(file: FileIO, operation: int) -> bool:
    """False if another process has it. On a file system without locks, two writers of a file write the same bytes."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_named(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
