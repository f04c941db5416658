"""Checks for what an installation may lack: the extras that only some models and devices need, and Linux."""

import importlib.util
import sys

from tonnage.core.errors import InputError, TonnageError

# For each extra of pyproject.toml: its packages, and the names that they are imported by.
EXTRAS = {
    "audio": {"av": "av", "python-multipart": "python_multipart", "torch": "torch", "transformers": "transformers"},
    "cuda": {"torch": "torch", "triton": "triton"},
    "mistral": {"mistral-common": "mistral_common"},
    "parallel": {"torch": "torch"},
    "ray": {"ray": "ray", "torch": "torch"},
    "reference": {"torch": "torch"},
    "vision": {"pillow": "PIL", "torch": "torch", "transformers": "transformers"},
}


class MissingExtraError(InputError):
    """An optional package is not installed. Installing `extra` mends that."""

    extra: str


def missing_packages(extra: str) -> list[str]:
    """It imports none of them."""
    return [package for package, module in EXTRAS[extra].items() if not _is_installed(module)]


def require_extra(extra: str, purpose: str, otherwise: str = "") -> None:
    if missing := missing_packages(extra):
        remedy = f"run `pip install {' '.join(missing)}`" + (f", or {otherwise}" if otherwise else "")
        error = MissingExtraError(f"{purpose} needs {' and '.join(missing)}: {remedy}")
        error.extra = extra
        raise error


def require_linux(purpose: str) -> None:
    """The memory bound rests on Linux's /proc, cgroups and resource limits."""
    if sys.platform != "linux" or not all(map(_is_installed, ("fcntl", "resource"))):
        raise TonnageError(f"{purpose} needs Linux. `tonnage plan MODEL --gpu NAME` and `tonnage doctor` work here too")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # from a hook that forbids it
        return False
