"""Chooses the build of the kernels that this processor runs best."""

import importlib
import os
from types import ModuleType

from tonnage.core.errors import InputError, TonnageError

_VARIABLE = "TONNAGE_CPU_ISA"


def runnable_builds() -> list[str]:
    """Best first."""
    return list(load_build("portable").runnable_builds())


def choose_build() -> str:
    """`avx512` and `avx2` mean the best build of that width; a full name such as `avx512_bf16` demands that one."""
    runnable = runnable_builds()
    asked = os.environ.get(_VARIABLE, "").strip().lower()
    for name in runnable:
        if asked in ("", name, name.partition("_")[0]):
            return name
    raise InputError(f"{_VARIABLE} is {asked!r}, but this processor runs only {', '.join(runnable)}")


def load_build(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}._{name}")
    except ImportError as error:
        raise TonnageError(f"the {name} kernels did not load ({error}); install Tonnage again") from None
