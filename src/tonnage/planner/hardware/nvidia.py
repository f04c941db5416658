"""The GPUs that CUDA would show this process, in its order. NVML tells without a CUDA context, and without torch."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

MIN_CAPABILITY = (7, 5)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia")  # the second is WSL's

# Run in a process of its own: once CUDA has started in ours, it ignores changes to CUDA_VISIBLE_DEVICES.
_ASK_CUDA = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    for device in range(count.value):
        if cuda.cuDeviceGetUuid_v2(raw, device) == 0:
            print(uuid.UUID(bytes=raw.raw))
"""


class NvmlDevice(NamedTuple):
    """A GPU as NVML reports it."""

    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    bandwidth_gb_s: float | None


class NoGpuError(Exception):
    """No GPU can be used, and why. It is a `fault` if the machine has one that would have been used."""

    def __init__(self, reason: str, *, fault: bool) -> None:
        super().__init__(reason)
        self.fault = fault


def visible_cards() -> list[NvmlDevice]:
    """At least one. Ranks take GPUs by CUDA's numbers, so the list ends before the first that is too old."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    names_none = f"CUDA_VISIBLE_DEVICES={wanted!r:.80} names none"
    if not any(map(os.path.exists, _DRIVER_FILES)):
        raise NoGpuError("this machine has no NVIDIA driver (in Docker, add --gpus all)", fault=False)
    if wanted in ("", "-1"):  # the usual ways to hide them on purpose
        raise NoGpuError(names_none, fault=False)
    try:
        import pynvml
    except ImportError:
        raise NoGpuError("the package that finds them is missing (pip install nvidia-ml-py)", fault=True) from None
    try:
        pynvml.nvmlInit()
        try:
            cards = [_card(pynvml, handle) for handle in _visible_handles(pynvml, wanted)]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoGpuError(f"the NVIDIA driver says {str(error)!r} (see nvidia-smi)", fault=True) from None
    if not cards:
        raise NoGpuError(names_none if wanted else "the NVIDIA driver lists none", fault=bool(wanted))
    usable = next((index for index, card in enumerate(cards) if card.capability < MIN_CAPABILITY), len(cards))
    if not usable:
        versions = "compute capability {}.{}, and Tonnage needs {}.{}".format(*cards[0].capability, *MIN_CAPABILITY)
        raise NoGpuError(f"the {cards[0].name} has {versions}", fault=True)
    return cards[:usable]


def _visible_handles(nvml: ModuleType, wanted: str | None) -> list[object]:
    """NVML lists GPUs by bus. So does CUDA, unless they differ, when the fastest is first, or are cut up by MIG."""
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    alike = len({nvml.nvmlDeviceGetName(handle) for handle in handles}) <= 1
    by_bus = alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not by_bus or any(_has_mig(nvml, handle) for handle in handles):
        return [_by_uuid(nvml, uuid) for uuid in _ask_cuda()]
    if wanted is None:
        return handles
    return [handles[index] for index in _chosen(wanted, [nvml.nvmlDeviceGetUUID(handle) for handle in handles])]


def _chosen(wanted: str, uuids: Sequence[str]) -> list[int]:
    """As CUDA reads it: numbers, or the starts of UUIDs. The list ends at a wrong one, and a repeat empties it."""
    chosen: list[int] = []
    for word in map(str.strip, wanted.split(",")):
        if number := re.match(r"\+?([0-9]{1,9})", word):
            matches = [int(number[1])] if int(number[1]) < len(uuids) else []
        else:
            matches = [index for index, uuid in enumerate(uuids) if word.startswith("GPU-") and uuid.startswith(word)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def _ask_cuda() -> list[str]:
    answer = subprocess.run([sys.executable, "-I", "-S", "-c", _ASK_CUDA], capture_output=True, text=True, check=False)
    return answer.stdout.split()


def _has_mig(nvml: ModuleType, handle: object) -> bool:
    with contextlib.suppress(nvml.NVMLError):  # most GPUs cannot be
        return bool(nvml.nvmlDeviceGetMigMode(handle)[0])
    return False


def _by_uuid(nvml: ModuleType, uuid: str) -> object:
    with contextlib.suppress(nvml.NVMLError):
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _card(nvml: ModuleType, handle: object) -> NvmlDevice:
    whole, bandwidth = handle, None
    with contextlib.suppress(nvml.NVMLError):
        whole = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    with contextlib.suppress(nvml.NVMLError):  # two transfers in each cycle, and the clock is in MHz
        megahertz = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_MEM)
        bandwidth = 2 * megahertz * nvml.nvmlDeviceGetMemoryBusWidth(handle) / 8 / 1000 or None
    try:  # what the driver reserves is not in CUDA's total, which is the one that utilization is a fraction of
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        total = memory.total - memory.reserved
    except nvml.NVMLError:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total = memory.total
    capability = nvml.nvmlDeviceGetCudaComputeCapability(whole)
    return NvmlDevice(nvml.nvmlDeviceGetName(handle), total, memory.free, capability, bandwidth)
