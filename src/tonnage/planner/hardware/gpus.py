"""Common GPUs, by the names that people type."""

import functools
import re
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.sizes import GIB, format_bytes, parse_size
from tonnage.planner.hardware.cards import CARDS, PCIE_BANDWIDTHS, USUAL_SIZES
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.hardware.nvidia import MIN_CAPABILITY

MAX_GPUS = 128
CATALOGUE = {
    name: Gpu(
        name,
        total_bytes=int(card.total_gib * GIB),
        free_bytes=int(card.total_gib * GIB),
        capability=card.capability,
        bandwidth_gb_s=card.bandwidth_gb_s,
        unified=card.kind == "unified",
    )
    for name, card in CARDS.items()
}

# A unit must be spelled out, as `3090ti` and `4090m` are cards. No GPU has more memory than the limit.
_MEMORY = re.compile(r"\d{1,6}(\.\d{1,6})? ?(g|gi|gi?b|mi|mi?b)", re.IGNORECASE)
_MAX_MEMORY_BYTES = 512 * GIB
_SIZE = re.compile(r"(?<![a-z\d])(\d{1,3}) ?g(?:i?b)?(?![a-z])")
# Makers, lines and form factors, as nvidia-smi and the clouds add them.
_NOISE = re.compile(
    r"nvidia|geforce|tesla|quadro|amd|instinct|rtx|sxm\d? ?(?:ac|pc)?|pci ?e|hbm\de?|oam|generation|gpu|dgx|jetson|agx|"
    r"(?:max q )?(?:workstation|server) edition|(?:founders edition|fe|lhr)$"
)
_SYNONYMS = {
    r"gb10\b": "spark",
    r"\bt5000\b": "thor",
    r"(?<=h200) ?nvl\b": "",
    r"(?<=gh200) (?:120|480) ?gb?\b": "",  # the driver names it by the host's RAM
    r"(?<=\d0)( ?ti)? ?s\b(?<!l40s)(?<!l40 s)": r"\1 super",
    r"mobile|notebook|(?:with )?max q design|(?<=[2-5]0[5-9]0) ?m\b": "laptop",
}


def find_gpus(typed: str, count: int | None = None) -> tuple[Gpu, ...]:
    """The GPUs that --gpu and --gpu-count name: `H100`, `8xH100`, or a list like `2x4090,3090`."""
    words = [word.strip() for word in re.split("[,+]", typed)]
    if not all(words):
        raise InputError("--gpu has an empty name: name a GPU, like 4090, or its memory, like 24GiB", "gpu")
    if count is not None and words[1:]:
        raise InputError("--gpu-count needs one kind of GPU: write the counts in the list, like 2x4090,3090", "gpu")
    gpus: list[Gpu] = []
    for word in words:
        counted = re.fullmatch(r"(\d{1,3}) ?[x*\u00d7] ?(.+)", word, re.IGNORECASE)
        gpu = find_gpu(counted[2] if counted else word)
        if gpus and gpus[-1].name in CARDS and _MEMORY.fullmatch(word):  # as nvidia-smi's CSV has it
            raise InputError(
                f"--gpu {typed!r:.60} could be one GPU and its memory, or two: leave {word} out, or write 1x{word}",
                "gpu",
            )
        stated = int(counted[1]) if counted else 1
        gpus += [gpu] * checked_count(stated if count is None else count)
    checked_count(len(gpus))
    if len({gpu.unified for gpu in gpus}) > 1:
        raise InputError(f"--gpu {typed!r:.60} mixes cards with a machine of unified memory: plan them apart", "gpu")
    return tuple(gpus)


def checked_count(count: int) -> int:
    if not 1 <= count <= MAX_GPUS:
        raise InputError(f"the count of GPUs is {count}; it should be from 1 to {MAX_GPUS}", "gpu_count")
    return count


def find_gpu(typed: str) -> Gpu:
    """A card's name, or a size of memory."""
    shown = f"--gpu {typed!r:.60}"
    if _MEMORY.fullmatch(typed.strip()) and GIB <= (size := parse_size(typed)) <= _MAX_MEMORY_BYTES:
        return Gpu(f"GPU of {format_bytes(size)}", size, size)
    matches = _matches(typed)
    if len(matches) == 1:
        return _variant(matches[0], typed)
    if matches:
        raise InputError(f"{shown} could mean {' or '.join(map(repr, matches))}: name one", "gpu")
    stated = _SIZE.search(_spaced(typed))
    if stated and (others := _matches(_SIZE.sub("", _spaced(typed)))):
        sizes = " or ".join(f"{size} GB" for size in sorted({CARDS[name].box_gb for name in others}))
        raise InputError(
            f"{shown}: Tonnage knows that GPU only with {sizes}; for this size, write --gpu {stated[1]}GiB", "gpu"
        )
    raise InputError(
        f"{shown} is not a GPU that Tonnage knows: give its memory, like --gpu 24GiB; --gpu all lists the names", "gpu"
    )


def recognize_gpu(reported: str) -> Gpu | None:
    """For a name that a driver gave."""
    matches = _matches(reported)
    return _variant(matches[0], reported) if len(matches) == 1 else None


def why_unsupported(gpu: Gpu) -> str | None:
    if gpu.name in CARDS and gpu.capability is None:
        return "it runs only on NVIDIA's GPUs"
    if gpu.capability and gpu.capability < MIN_CAPABILITY:
        return "it needs compute capability {}.{}, and this GPU has {}.{}".format(*MIN_CAPABILITY, *gpu.capability)
    return None


def _spaced(name: str) -> str:
    """In lower case, with single spaces between its words, and one word for each thing."""
    spaced = " ".join(re.findall("[a-z0-9]+", name.lower()))
    for pattern, word in _SYNONYMS.items():
        spaced = re.sub(pattern, word, spaced)
    return spaced


def _model(name: str) -> str:
    return _NOISE.sub("", _SIZE.sub("", _spaced(name))).replace(" ", "")


@functools.cache
def _models() -> dict[str, str]:
    return {name: _model(name) for name in CARDS}


def _matches(typed: str) -> list[str]:
    """An exact name wins over a part of one: `L40` is not the L40S, and `H100` not the H100 NVL."""
    model, size = _model(typed), _SIZE.search(_spaced(typed))
    sized = {name: own for name, own in _models().items() if not size or CARDS[name].box_gb == int(size[1])}
    endings = ("", "{}", "{}g", "{}gb", "{}gib")  # a size that was typed with no space before it
    exact = [name for name, own in sized.items() if model in (own + end.format(CARDS[name].box_gb) for end in endings)]
    if exact:
        return [name for name in exact if name in USUAL_SIZES] or exact
    if not re.search(r"\d{3}", model):
        return []
    # `pro6000` may be the start of a name, and `6000` any number in one. A Ti or a Super is another card.
    start = r"(?<!\d)" if model[0].isdigit() else "^"
    return [name for name, own in sized.items() if re.search(rf"{start}{model}(?!\d|ti|super|d)", own)]


def _variant(name: str, typed: str) -> Gpu:
    if name in PCIE_BANDWIDTHS and "pcie" in _spaced(typed).replace(" ", ""):
        return replace(CATALOGUE[name], name=f"{name} PCIe", bandwidth_gb_s=PCIE_BANDWIDTHS[name])
    return CATALOGUE[name]
