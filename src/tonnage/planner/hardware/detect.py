"""The planner's description of hardware, and its detection on this machine."""

import os
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tonnage.core.errors import InputError
from tonnage.core.files.pack_folder import packed_bytes
from tonnage.core.options import Options
from tonnage.core.packages import require_linux
from tonnage.core.process import status_bytes
from tonnage.core.sizes import GIB, MIB
from tonnage.kernels.cpu.builds import is_installed
from tonnage.planner.hardware.linux import Machine
from tonnage.planner.hardware.nvidia import NoGpuError, NvmlDevice, visible_cards

_IN_MEMORY_FILESYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


@dataclass(frozen=True)
class Disk:
    """The folder of the disk tier, and its free space."""

    folder: Path
    free_bytes: int
    problem: str | None = None  # why the folder cannot hold a spill file
    packed_bytes: int = 0  # of experts that earlier starts left there, which a start reuses or may delete


@dataclass(frozen=True)
class Gpu:
    """One GPU, detected or named: its memory, compute capability and bandwidth."""

    name: str
    total_bytes: int
    free_bytes: int  # before a CUDA context of ours exists
    capability: tuple[int, int] | None = None
    bandwidth_gb_s: float | None = None
    context_bytes: int = 0  # our CUDA context and the libraries' workspaces, where they were measured
    unified: bool = False  # its memory is the host's RAM, as on a DGX Spark
    nccl_bytes: int = 0  # NCCL's buffers, where they were measured

    @property
    def has_bf16(self) -> bool:
        return self.capability is None or self.capability >= (8, 0)


@dataclass(frozen=True)
class Hardware:
    """The cores, RAM, disk and GPUs to plan for. With several machines, the host's figures are the smallest's."""

    threads: int
    total_bytes: int  # the host's RAM, or the limit of this process's cgroup if that is less
    available_bytes: int  # what this process may hold at its peak, a margin already taken off
    process_bytes: int  # what it holds now
    disk: Disk
    gpus: tuple[Gpu, ...] = ()  # in the order in which ranks take them; none runs the model on the CPU
    nodes: int = 1
    max_ranks_per_node: int | None = None
    cpu_only_torch: bool = False  # that build is much smaller than the usual one
    gpu_warning: str | None = None  # if the machine has a GPU that was wanted, and cannot be used
    ram_gb_s: float | None = None  # what its threads read together, where that was measured
    has_cpu_kernels: bool = True  # an installation for a GPU may lack them


def detect_hardware(
    options: Options,
    machine: Machine = Machine(),  # noqa: B008 (it is frozen)
    gpus: tuple[Gpu, ...] | None = None,
) -> Hardware:
    """`gpus` are those that were found earlier, before a CUDA context of ours took some of their memory."""
    require_linux("running a model on this machine")
    gpus, gpu_warning = (gpus, None) if gpus else _find_gpus(options, machine)
    total, free = machine.memory_bytes("MemTotal"), machine.memory_bytes("MemAvailable")
    if cgroup := machine.cgroup_memory():
        total, free = min(total, cgroup.limit_bytes), min(free, cgroup.free_bytes)
    resident, anonymous = status_bytes("VmRSS", "RssAnon", proc=machine.proc)
    available = less_margin(max(0, free) + anonymous)
    # What is available drifts. Kept to six significant bits, it gives `plan` and the `serve` after it one answer.
    available -= available % (1 << max(0, available.bit_length() - 6))
    return Hardware(
        threads=_threads(machine),
        total_bytes=total,
        available_bytes=available,
        process_bytes=resident,
        disk=_disk(options.kv_disk_dir, machine),
        gpus=gpus,
        gpu_warning=gpu_warning,
        cpu_only_torch=_has_cpu_only_torch(),
        has_cpu_kernels=is_installed("portable"),
    )


def less_margin(ram_bytes: int) -> int:
    """RAM, less a margin for the kernel's own use on our behalf (page tables, sockets) and for the neighbours."""
    return max(0, ram_bytes - max(32 * MIB, ram_bytes // 25))


def _has_cpu_only_torch() -> bool:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return False
    libraries = [path.name for path in Path(torch.origin).parent.glob("lib/libtorch_*")]
    return bool(libraries) and not any(gpu in name for name in libraries for gpu in ("cuda", "hip", "xpu"))


def detect_gpus(options: Options) -> tuple[Gpu, ...]:
    return _find_gpus(options, Machine())[0]


def _find_gpus(options: Options, machine: Machine) -> tuple[tuple[Gpu, ...], str | None]:
    """With a warning, if there is one and it cannot be used."""
    if options.device == "cpu":
        return (), None
    if options.device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return (Gpu("Triton's interpreter", 4 * GIB, 4 * GIB),), None
    try:
        return tuple(_gpu(card, machine) for card in visible_cards()), None
    except NoGpuError as reason:
        if options.device == "cuda":
            raise InputError(f"--device cuda needs a GPU, but {reason}; or use --device cpu", "device") from None
        warning = f"THE GPU IS NOT USED, as {reason}. The model runs on the CPU; --device cpu silences this."
        return (), warning if reason.fault else None


def _gpu(card: NvmlDevice, machine: Machine) -> Gpu:
    name, total, free, capability, bandwidth = card
    if total is not None and free is not None:
        return Gpu(name, total, free, capability, bandwidth)
    total, free = machine.memory_bytes("MemTotal"), machine.memory_bytes("MemAvailable")
    return Gpu(name, total, free, capability, bandwidth, unified=True)


def _threads(machine: Machine) -> int:
    asked = os.environ.get("TONNAGE_NUM_THREADS", "").strip()
    if not asked:
        return machine.usable_cores()
    if not (asked.isdecimal() and 1 <= int(asked) <= 1024):
        raise InputError(f"TONNAGE_NUM_THREADS is {asked!r}; it should be a number from 1 to 1024")
    return int(asked)


def _disk(asked: str | None, machine: Machine) -> Disk:
    name = asked or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tonnage")
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    filesystem = machine.filesystem_of(existing)
    problem = None
    if not existing.is_dir():
        problem = "is not a folder"
    elif filesystem in _IN_MEMORY_FILESYSTEMS:
        problem = f"is on {filesystem}, which is RAM, not disk"
    elif not os.access(existing, os.W_OK | os.X_OK):
        problem = "is not writable"
    if problem and asked:
        raise InputError(f"--kv-disk-dir {folder} {problem}: name a folder on a disk", "kv_disk_dir")
    if problem:
        return Disk(folder, 0, problem)
    return Disk(folder, shutil.disk_usage(existing).free, packed_bytes=packed_bytes(folder))
