"""Verdicts on disk, one small file each. Any of them may be deleted, and one that cannot be read counts as absent."""

import contextlib
import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tonnage.kernels.cuda.choice import CANDIDATES, allowed_kernels
from tonnage.planner.plan import Device
from tonnage.selftest.cases import Case
from tonnage.selftest.verdict import Verdict
from tonnage.selftest.watch import Name

logger = logging.getLogger("tonnage")

_VERSION = 1
_PACKAGE = Path(__file__).parents[1]
# The code that decides what runs on a GPU, and that judges it.
_SOURCES = ("kernels", "layers", "runner/loader", "selftest", "spec")
_DISTRIBUTIONS = ("torch", "triton", "pytorch", "nvidia", "cuda")  # the starts of their names


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "tonnage", "selftest")


def verdict_path(device: Device, cases: Sequence[Case], withheld: frozenset[Name]) -> Path:
    gpu = (device.name, device.total_bytes)
    facts = (_VERSION, gpu, driver_version(), installed_versions(), allowed_kernels(), sorted(withheld))
    digest = hashlib.sha256(repr((facts, [case.signature for case in cases])).encode())
    for path in _source_files():
        digest.update(path.read_bytes())
    return cache_folder() / f"{digest.hexdigest()[:32]}.json"


def read_verdict(path: Path) -> Verdict | None:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _VERSION:
            return None
        passed = {(str(operation), str(name)) for operation, name in stored["passed"]}
        return Verdict(passed, {(str(operation), str(name)): str(why) for operation, name, why in stored["rejected"]})
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def write_verdict(path: Path, verdict: Verdict) -> None:
    """In place, with no temporary file to leave behind. Part of a file is not valid JSON."""
    rejected = [[*name, why] for name, why in sorted(verdict.rejected.items())]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": _VERSION, "passed": sorted(verdict.passed), "rejected": rejected}))
    except OSError as error:
        logger.warning(
            "Cannot keep the self-test's verdict in %s (%s), so it runs at each start; set XDG_CACHE_HOME to a "
            "folder that can be written",
            path.parent,
            error.strerror,
        )


def driver_version() -> str:
    with contextlib.suppress(OSError):
        return " ".join(Path("/proc/driver/nvidia/version").read_text(errors="replace").partition("\n")[0].split())
    with contextlib.suppress(ImportError):  # WSL has no such file
        import pynvml

        with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            return str(pynvml.nvmlSystemGetDriverVersion())
    return "none"


def installed_versions() -> list[str]:
    """Of torch, Triton, CUDA's libraries and the candidates' packages. Their folders' names tell, without an import."""
    modules = {each.module for candidates in CANDIDATES.values() for each in candidates if each.module}
    folders = (path.stem.lower() for place in sys.path for path in Path(place).glob("*.dist-info"))
    return sorted({name for name in folders if name.startswith((*_DISTRIBUTIONS, *modules))})


def _source_files() -> Iterator[Path]:
    for folder in _SOURCES:
        yield from sorted((_PACKAGE / folder).rglob("*.py"))
