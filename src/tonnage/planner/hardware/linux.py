"""What Linux says about this process: its memory, its control groups and its mounts."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")  # fields of memory.stat


@dataclass(frozen=True)
class Mount:
    """One line of /proc/self/mountinfo."""

    root: Path
    point: Path
    filesystem: str
    options: frozenset[str]


@dataclass(frozen=True)
class CgroupMemory:
    """The memory limit of this process's cgroups, and what is left of it."""

    limit_bytes: int
    free_bytes: int  # what is left, counting as free the caches that the kernel can reclaim


@dataclass(frozen=True)
class Machine:
    """A reader of this machine's /proc and /sys."""

    proc: Path = Path("/proc")
    sys: Path = Path("/sys")

    def memory_bytes(self, field: str) -> int:
        """A field of /proc/meminfo."""
        return _fields(self.proc / "meminfo")[field] * 1024

    def cgroup_memory(self) -> CgroupMemory | None:
        """The tightest figures of the enclosing cgroups; None if none has a limit."""
        limits, free = [], []
        for folder in self._cgroups("memory"):
            stat = _fields(folder / "memory.stat")
            limit = min(_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
            limit = min(limit, stat.get("hierarchical_memory_limit", limit))  # of parents that a container cannot see
            if limit >= 2**62:  # version 1 spells "no limit" as a huge number
                continue
            used = min(_number(folder / name) for name in ("memory.current", "memory.usage_in_bytes"))
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _RECLAIMABLE)
            limits.append(int(limit))
            free.append(int(limit) - (max(0, int(used) - cache) if math.isfinite(used) else 0))
        return CgroupMemory(min(limits), min(free)) if limits else None

    def usable_cores(self) -> int:
        """The physical cores in the affinity mask, or the tightest cgroup's quota, rounded, if that is fewer."""
        topology = self.sys / "devices/system/cpu"
        siblings = {_text(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)}
        cores = len(siblings)
        for folder in self._cgroups("cpu"):
            version_1 = [_text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
            words = _text(folder / "cpu.max").split() or version_1
            if len(words) == 2 and all(word.isdigit() for word in words):
                cores = min(cores, max(1, round(int(words[0]) / int(words[1]))))
        return cores

    def largest_cache_bytes(self) -> int:
        """Of the processor's last level, over all its instances that this process may use; 0 if Linux does not say."""
        folders = (self.sys / f"devices/system/cpu/cpu{n}/cache/index3" for n in os.sched_getaffinity(0))
        sizes = {_text(folder / "shared_cpu_list"): _text(folder / "size").removesuffix("K") for folder in folders}
        return 1024 * sum(int(size) for size in sizes.values() if size.isdigit())

    def filesystem_of(self, path: Path) -> str:
        enclosing = [mount for mount in self._mounts() if path.is_relative_to(mount.point)]
        # Of two mounts on one point, the later hides the earlier.
        return max(reversed(enclosing), key=lambda mount: len(mount.point.parts)).filesystem if enclosing else ""

    def _mounts(self) -> Iterator[Mount]:
        for line in _text(self.proc / "self/mountinfo").split("\n"):
            before, _, after = (part.split(" ") for part in line.partition(" - "))
            if len(before) >= 5 and len(after) >= 3:
                root, point = map(_mount_path, before[3:5])
                yield Mount(root, point, after[0], frozenset(after[2].split(",")))

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """The folders of this process's cgroup and of all that enclose it, in either version."""
        mounts = list(self._mounts())
        for line in _text(self.proc / "self/cgroup").splitlines():
            _, controllers, name = line.split(":", 2)
            for mount in mounts:
                version_1 = controller in controllers.split(",") and controller in mount.options
                if mount.filesystem != ("cgroup" if version_1 else "cgroup2") or (controllers and not version_1):
                    continue
                # A container may see only its own part of the tree, mounted as the whole.
                inside = Path(name).relative_to(mount.root) if Path(name).is_relative_to(mount.root) else Path()
                yield from (mount.point / folder for folder in (inside, *inside.parents))


def _mount_path(word: str) -> Path:
    """The kernel writes white space and backslashes in octal."""
    return Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), word))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def _number(path: Path) -> float:
    """Infinite if the file is absent or says "max"."""
    text = _text(path)
    return int(text) if text.isdigit() else math.inf


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", _text(path), re.MULTILINE)}
