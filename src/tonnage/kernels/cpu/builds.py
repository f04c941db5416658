"""Chooses the build of the CPU kernels: the best one that is installed and that this processor runs."""

import importlib
import importlib.util
import os
from types import ModuleType

from tonnage.core.errors import InputError, TonnageError

_VARIABLE = "TONNAGE_CPU_ISA"


def runnable_builds() -> list[str]:
    """Best first. `make serve` compiles only the first and the last of those that the processor runs."""
    if not is_installed("portable"):
        raise TonnageError(
            "this installation has no CPU kernels, as a C++20 compiler or Python's headers were missing: install them "
            "(on Debian or Ubuntu, `sudo apt-get install g++ python3-dev`), and then install Tonnage again"
        )
    return [name for name in load_build("portable").runnable_builds() if is_installed(name)]


def choose_build() -> str:
    """`avx512` and `avx2` mean the best build of that width; a full name such as `avx512_bf16` demands that one."""
    runnable = runnable_builds()
    asked = os.environ.get(_VARIABLE, "").strip().lower()
    for name in runnable:
        if asked in ("", name, name.partition("_")[0]):
            return name
    raise InputError(
        f"{_VARIABLE} is {asked!r}, but of the installed builds this processor runs only {', '.join(runnable)}"
    )


def load_build(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}._{name}")
    except ImportError as error:
        raise TonnageError(f"the {name} kernels did not load ({error}); install Tonnage again") from None


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(f"{__package__}._{name}") is not None
