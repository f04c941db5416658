"""Which implementation each GPU operation uses. It is plain data, and imports neither torch nor Triton.

To add a candidate, list it in CANDIDATES, and guard its use with `device.choice.uses(operation, name)`. Ask last, once
the call is known to suit the candidate: the self-test blames a wrong result on the candidates that were granted.
"""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.terminal import printable
from tonnage.spec.weights.formats import GGML_BLOCKS

VARIABLE = "TONNAGE_KERNELS"


class Candidate(NamedTuple):
    """One implementation of an operation."""

    name: str
    module: str | None = None  # the top-level module of a library's kernel; None for our own
    architectures: range = range(1000)  # 90 is sm_90


FALLBACK = Candidate("triton")  # takes every call on every card
_BY_PAGE = Candidate("triton_by_page")
_BY_LANE = Candidate("triton_by_lane")
_FLASH = Candidate("flash", "torch", range(80, 1000))
_CUDNN = Candidate("cudnn", "torch", range(90, 91))  # for the earlier keys of the spans that `flash` takes

_FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4")  # as in `CodeFormat.number`


def _humming(number: str) -> tuple[Candidate, ...]:
    """The first rounds the activations to FP8, and takes only the matrices whose checkpoint asks for that."""
    w8a8 = Candidate("humming_w8a8", "humming", range(89, 130))
    return *([w8a8] if number == "fp8" else []), Candidate("humming", "humming", range(75, 130))


def _own_gemms(number: str) -> tuple[Candidate, ...]:
    return (FALLBACK,) if number == "nvfp4" else (Candidate("triton_by_group"), FALLBACK)


# In order of preference. A call that does not suit one candidate goes to the next.
CANDIDATES: dict[str, tuple[Candidate, ...]] = {
    **{f"gemm_{number}": (*_humming(number), *_own_gemms(number)) for number in _FORMATS},
    **{f"experts_{number}": (*_humming(number), *_own_gemms(number)) for number in _FORMATS},
    **{f"{kind}_{number}": (_BY_LANE, FALLBACK) for kind in ("gemm", "experts") for number in GGML_BLOCKS},
    "prefill_attention": (_CUDNN, _FLASH, _BY_PAGE, FALLBACK),
    "decode_attention": (_BY_PAGE, FALLBACK),
    "mla_prefill": (_FLASH, _BY_PAGE, FALLBACK),
    "delta_prefill": (Candidate("fla", "fla", range(80, 1000)), FALLBACK),
    "sampling": (Candidate("triton_candidates"), FALLBACK),
}


@dataclass(frozen=True)
class KernelChoice:
    """The candidates that may be used, as (operation, name). It is settled before any weight is packed."""

    enabled: frozenset[tuple[str, str]] = frozenset()  # the fallbacks are not listed
    probing: ClassVar[bool] = False  # a candidate also takes calls that are too small to gain by it, so as to be tested

    def uses(self, operation: str, name: str) -> bool:
        return (operation, name) in self.enabled

    def without(self, *candidates: tuple[str, str]) -> "KernelChoice":
        return KernelChoice(self.enabled - set(candidates))


def builtin() -> KernelChoice:
    """Our own kernels, and no library's."""
    return KernelChoice(frozenset((operation, each.name) for operation, each in _optional() if not each.module))


def offered(architecture: int) -> KernelChoice:
    """The candidates that are installed, that suit this GPU, and that TONNAGE_KERNELS allows. None is tested yet."""
    allowed = allowed_kernels()
    return KernelChoice(
        frozenset(
            (operation, each.name)
            for operation, each in _optional()
            if allowed != "fallback"
            and architecture in each.architectures
            and (not each.module or (allowed == "auto" and importlib.util.find_spec(each.module)))
        )
    )


def allowed_kernels() -> str:
    """`auto` allows every candidate, `builtin` our own, and `fallback` only the last of each operation."""
    value = os.environ.get(VARIABLE) or "auto"
    if value not in ("auto", "builtin", "fallback"):
        raise InputError(f"{VARIABLE}={printable(value)}: give auto, builtin or fallback")
    return value


def _optional() -> Iterator[tuple[str, Candidate]]:
    return ((operation, each) for operation, candidates in CANDIDATES.items() for each in candidates[:-1])
