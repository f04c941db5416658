"""Where the pack cache is, and what it holds. A plan needs only this, which works on any system."""

import contextlib
import os
from pathlib import Path


def pack_folder(disk_folder: Path) -> Path:
    return disk_folder / "experts"


def packed_bytes(disk_folder: Path) -> int:
    return sum(stat.st_size for stat in pack_files(pack_folder(disk_folder)).values())


def pack_files(folder: Path) -> dict[Path, os.stat_result]:
    """The cache's own files, of any version."""
    files = {}
    with contextlib.suppress(OSError):
        for path in folder.glob("v[0-9]*" + 3 * ("-" + 20 * "[0-9a-f]") + "*"):
            with contextlib.suppress(OSError):
                files[path] = path.stat()
    return files
