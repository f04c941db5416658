"""Common GPUs, by the names that people type."""

import difflib
import re
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.sizes import GIB, format_bytes, parse_size
from tonnage.planner.hardware import Gpu
from tonnage.planner.nvidia import LEAST_CAPABILITY

# The total that CUDA reports, in GiB (the lowest reading in public logs); the size on the box, in GB; the compute
# capability; and the nominal bandwidth, in GB/s.
_CARDS: dict[str, tuple[float, int, tuple[int, int] | None, int | None]] = {
    "RTX 3060 12GB": (11.627, 12, (8, 6), 360),
    "T4": (14.563, 16, (7, 5), 320),
    "RTX A4000": (15.61, 16, (8, 6), 448),
    "V100 16GB": (15.752, 16, (7, 0), 900),
    "A10G": (21.988, 24, (8, 6), 600),
    "A10": (21.99, 24, (8, 6), 600),
    "L4": (22.161, 24, (8, 9), 300),
    "RTX 4090": (23.52, 24, (8, 9), 1008),
    "A30": (23.53, 24, (8, 0), 933),
    "RTX 3090": (23.56, 24, (8, 6), 936),
    "RTX A5000": (23.67, 24, (8, 6), 768),
    "RTX 5090": (31.37, 32, (12, 0), 1792),
    "V100 32GB": (31.74, 32, (7, 0), 900),
    "A100 40GB": (39.381, 40, (8, 0), 1555),
    "L40": (44.4, 48, (8, 9), 864),
    "L40S": (44.42, 48, (8, 9), 864),
    "A40": (44.549, 48, (8, 6), 696),
    "RTX 6000 Ada": (47.399, 48, (8, 9), 960),
    "RTX A6000": (47.431, 48, (8, 6), 768),
    "H100 80GB": (79.11, 80, (9, 0), 3350),
    "A100 80GB": (79.14, 80, (8, 0), 2039),
    "H100 NVL": (93.0, 94, (9, 0), 3900),
    "RTX PRO 6000 Blackwell": (94.968, 96, (12, 0), 1792),
    "H20": (95.005, 96, (9, 0), None),
    "H200": (139.8, 141, (9, 0), 4800),
    "B200": (178.35, 180, (10, 0), 8000),
    "MI300X": (191.688, 192, None, 5300),
}
_BOX_GB = {name: box_gb for name, (_, box_gb, _, _) in _CARDS.items()}
_PCIE_BANDWIDTHS = {"H100 80GB": 2000, "A100 80GB": 1935}
_AMD = ("MI300X",)

MOST_GPUS = 128
CATALOGUE = {
    name: Gpu(name, int(gib * GIB), int(gib * GIB), capability, bandwidth)
    for name, (gib, _, capability, bandwidth) in _CARDS.items()
}

_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?(?![a-z])")
# Makers, lines and form factors, as nvidia-smi and the clouds add them.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|quadro|amd|instinct|rtx|sxm\d?|pci ?e|hbm\de?|oam|generation|gpu|"
    r"(?:max q )?(?:workstation|server) edition"
)


def find_gpu(typed: str) -> Gpu:
    """A card's name, or a size of memory."""
    if matches := _matches(typed):
        if len(matches) > 1:
            raise InputError(f"--gpu {typed!r:.60} could mean {' or '.join(map(repr, matches))}: name one", "gpu")
        return _variant(matches[0], typed)
    if re.fullmatch(r"[\d.]+ ?[mgt](i?b|i)?", typed.strip(), re.IGNORECASE) and (size := parse_size(typed)) >= GIB:
        return Gpu(f"GPU of {format_bytes(size)}", size, size)
    model = _model(typed)
    close = [name for name in _CARDS if difflib.SequenceMatcher(None, model, _model(name)).ratio() > 0.7]
    raise InputError(
        f"--gpu {typed!r:.60} is not a GPU that Tonnage knows: give its memory, like --gpu 24GiB, or name one of "
        f"{', '.join(close or _CARDS)}" + ("; --gpu all lists every one" if close else ""),
        "gpu",
    )


def split_count(typed: str | None, count: int | None) -> tuple[str | None, int | None]:
    """The values of --gpu and --gpu-count. A name may carry the count, as in `8xH100`."""
    name = typed and typed.strip()
    if name == "":
        raise InputError("--gpu is empty: name a GPU, like 4090, or its memory, like 24GiB", "gpu")
    if name and (counted := re.fullmatch(r"(\d{1,3}) ?[x*\u00d7] ?(.+)", name, re.IGNORECASE)):
        name, count = counted[2], int(counted[1]) if count is None else count
    if count is not None and not 1 <= count <= MOST_GPUS:
        raise InputError(f"--gpu-count is {count}; it should be from 1 to {MOST_GPUS}", "gpu_count")
    return name, count


def recognize_gpu(reported: str) -> Gpu | None:
    """For a name that a driver gave."""
    matches = _matches(reported)
    return _variant(matches[0], reported) if len(matches) == 1 else None


def why_unsupported(gpu: Gpu) -> str | None:
    if gpu.name in _AMD:
        return "it runs only on NVIDIA's GPUs"
    if gpu.capability and gpu.capability < LEAST_CAPABILITY:
        return "it needs compute capability {}.{}, and this GPU has {}.{}".format(*LEAST_CAPABILITY, *gpu.capability)
    return None


def _spaced(name: str) -> str:
    return " ".join(re.findall("[a-z0-9]+", name.lower()))


def _model(name: str) -> str:
    return _NOISE.sub("", _SIZE.sub("", _spaced(name))).replace(" ", "")


def _matches(typed: str) -> list[str]:
    """An exact name wins over a part of one: `L40` is not the L40S, and `H100` not the H100 NVL."""
    model, size = _model(typed), _SIZE.search(_spaced(typed))
    sized = [name for name, box_gb in _BOX_GB.items() if not size or box_gb == int(size[1])]
    exact = [name for name in sized if re.fullmatch(f"{_model(name)}({_BOX_GB[name]}(gb?)?)?", model)]
    partial = [name for name in sized if re.search(rf"{model}(?!\d)", _model(name))]
    return exact or (partial if re.search(r"\d{3}", model) else [])


def _variant(name: str, typed: str) -> Gpu:
    if name in _PCIE_BANDWIDTHS and "pcie" in _spaced(typed).replace(" ", ""):
        return replace(CATALOGUE[name], name=f"{name} PCIe", bandwidth_gb_s=_PCIE_BANDWIDTHS[name])
    return CATALOGUE[name]
