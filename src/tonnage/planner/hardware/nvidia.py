"""The GPUs that CUDA would show this process, in its order. NVML tells without a CUDA context, and without torch."""

import contextlib
import functools
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

MIN_CAPABILITY = (7, 5)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia")  # the second is WSL's
_PCI_DEVICES = Path("/sys/bus/pci/devices")  # a container sees the host's, even those that it was not given
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_AMD_DRIVER_FILE = "/dev/kfd"

_warn_once = functools.cache(logging.getLogger("tonnage").warning)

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
    """A GPU as NVML reports it. One whose memory is the host's RAM, as on a DGX Spark, reports no sizes."""

    name: str
    total_bytes: int | None
    free_bytes: int | None
    capability: tuple[int, int]
    bandwidth_gb_s: float | None


class NoGpuError(Exception):
    """No GPU can be used, and why. It is a `fault` if the machine has one that would have been used."""

    def __init__(self, reason: str, *, fault: bool) -> None:
        super().__init__(reason)
        self.fault = fault


def visible_cards() -> list[NvmlDevice]:
    """At least one. Ranks take GPUs by CUDA's numbers, so the list ends before one too old or unreadable."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    names_none = f"CUDA_VISIBLE_DEVICES={wanted!r:.80} names none"
    if wanted in ("", "-1"):  # the usual ways to hide them on purpose
        raise NoGpuError(names_none, fault=False)
    if not any(map(os.path.exists, _DRIVER_FILES)):
        raise _without_driver()
    try:
        import pynvml
    except ImportError:
        raise NoGpuError("the package that finds them is missing (pip install nvidia-ml-py)", fault=True) from None
    try:
        pynvml.nvmlInit()
        try:
            cards, obstacle = _usable_cards(pynvml, wanted)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        cards, obstacle = [], _explained(pynvml, error)
    if not cards:
        raise NoGpuError(obstacle or (names_none if wanted else "the NVIDIA driver lists none"), fault=True)
    if obstacle:
        _warn_once(
            f"CUDA's GPU {len(cards)} and any after it are left out, as {obstacle}. To use those after it, name the "
            "others in CUDA_VISIBLE_DEVICES"
        )
    return cards


def _without_driver() -> NoGpuError:
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.strip() == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                fix = "install one, or in Docker, add --gpus all"
                return NoGpuError(f"this process sees no driver for the NVIDIA GPU ({fix})", fault=True)
    if os.path.exists(_AMD_DRIVER_FILE):
        return NoGpuError("the GPU is AMD's, and Tonnage runs only on NVIDIA's", fault=True)
    return NoGpuError("this machine has no NVIDIA driver (in Docker, add --gpus all)", fault=False)


def _explained(nvml: ModuleType, error: Exception) -> str:
    if isinstance(error, nvml.NVMLError_LibraryNotFound):
        return "libnvidia-ml.so.1 was not found (in Docker, add --gpus all; or add its folder to LD_LIBRARY_PATH)"
    return f"the NVIDIA driver says {str(error)!r} (see nvidia-smi)"


def _usable_cards(nvml: ModuleType, wanted: str | None) -> tuple[list[NvmlDevice], str | None]:
    """With what is wrong with the next one, if there is one."""
    cards: list[NvmlDevice] = []
    try:
        for handle in _visible_handles(nvml, wanted):
            card = _card(nvml, handle)
            if card.capability < MIN_CAPABILITY:
                versions = "compute capability {}.{}, and Tonnage needs {}.{}".format(*card.capability, *MIN_CAPABILITY)
                return cards, f"the {card.name} has {versions}"
            cards.append(card)
    except nvml.NVMLError as error:
        return cards, _explained(nvml, error)
    return cards, None


def _visible_handles(nvml: ModuleType, wanted: str | None) -> Iterable[object]:
    """NVML lists GPUs by bus. So does CUDA, unless they differ, when the fastest is first, or are cut up by MIG.

    If one cannot be read, only CUDA can say whether it has a number.
    """
    try:
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        alike = len({nvml.nvmlDeviceGetName(handle) for handle in handles}) <= 1
        uuids = [nvml.nvmlDeviceGetUUID(handle) for handle in handles]
    except nvml.NVMLError:
        if not (uuids := _ask_cuda()):
            raise
        return (_by_uuid(nvml, uuid) for uuid in uuids)
    by_bus = alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not by_bus or any(_has_mig(nvml, handle) for handle in handles):
        return (_by_uuid(nvml, uuid) for uuid in _ask_cuda())
    return handles if wanted is None else [handles[index] for index in _chosen(wanted, uuids)]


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
    total, free = _memory(nvml, handle)
    capability = nvml.nvmlDeviceGetCudaComputeCapability(whole)
    return NvmlDevice(nvml.nvmlDeviceGetName(handle), total, free, capability, bandwidth)


def _memory(nvml: ModuleType, handle: object) -> tuple[int | None, int | None]:
    """Total and free. What the driver reserves is not in CUDA's total, of which utilization is a fraction."""
    with contextlib.suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
        return memory.total - memory.reserved, memory.free
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError_NotSupported:
        return None, None
    return memory.total, memory.free
