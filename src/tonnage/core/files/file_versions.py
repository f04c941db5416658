"""Content hashes of files, cached by inode, size and times, so that only changed files are hashed again."""

import functools
import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from tonnage.core.errors import InputError

_SETTLED_NS = 2 * 10**9  # the coarsest tick of a file system's clock: within one, a second write leaves no trace
_REMEMBERED = 512  # versions, of about 2 KiB each


class _Stamp(NamedTuple):
    absolute_path: str
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int  # unlike the other time, no program can set it back


def _stamp(path: Path) -> _Stamp:
    stat = path.stat()
    return _Stamp(os.path.abspath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True)
class FileVersion:
    """A set of files as they were at one moment, which can tell whether they have changed since."""

    paths: tuple[Path, ...] = field(compare=False)
    stamps: tuple[_Stamp, ...] | None  # None if a file is gone

    @classmethod
    def now(cls, *paths: Path) -> Self:
        try:
            return cls(paths, tuple(map(_stamp, paths)))
        except OSError:
            return cls(paths, None)

    def is_replaced(self) -> bool:
        """Files that are gone have not been."""
        return self.now(*self.paths).stamps not in (None, self.stamps)

    def digest(self) -> bytes:
        """Raises if the files are no longer this version, so it vouches for all that was read from them till now."""
        self._require_current()
        is_settled = all(time.time_ns() - stamp.changed_ns > _SETTLED_NS for stamp in self.stamps or ())
        return _remembered(self) if is_settled else self._hashed()

    def _hashed(self) -> bytes:
        digests = []
        for path in self.paths:
            try:
                with path.open("rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from None
        self._require_current()
        return hashlib.sha256(b"".join(digests)).digest()

    def _require_current(self) -> None:
        if self.stamps is None or self != self.now(*self.paths):
            raise InputError(f"the files in {self.paths[0].parent} changed while they were read: try again")


_remembered = functools.lru_cache(_REMEMBERED)(FileVersion._hashed)
