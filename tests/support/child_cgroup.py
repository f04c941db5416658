"""A memory limit that the kernel enforces, in a cgroup made below this process's own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.support.http_client import wait_until

_ROOT = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def child_cgroup(limit_bytes: int) -> Iterator[tuple[str, ...]]:
    """Yields the words that run a command in it. The limit is on an outer cgroup, as a pod's is around a container."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, name, limit = ("memory", "memory", "memory.limit_in_bytes") if "memory" in own else ("", "", "memory.max")
    outer = _ROOT / mount / own.get(name, "").lstrip("/") / f"tonnage-test-{os.getpid()}"
    with contextlib.ExitStack() as undo:
        try:
            for folder in (outer, outer / "inner"):
                folder.mkdir()
                undo.callback(_remove, folder)
            with open(outer / limit, "r+") as file:  # the kernel makes it, if it lends us the controller
                file.write(str(limit_bytes))
        except OSError as error:
            pytest.skip(f"this machine allows no child cgroup with a memory limit: {error}")
        yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(outer / "inner/cgroup.procs")


def _remove(folder: Path) -> None:
    wait_until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()
