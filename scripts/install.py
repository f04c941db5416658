"""Installs this clone into the virtual environment that runs it, for the Makefile, with a line for each stage.

install.py dev         every extra, the development tools and every build of the kernels
install.py runtime     only what a text model needs on this processor
install.py serve ...   `tonnage serve`; if the model or the GPU needs an extra, install that and start again

TONNAGE_QUICK_INSTALL=1 is for one run of the tests: it precompiles no package, and makes only some builds.
"""

import compileall
import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_INSTALLED = "TONNAGE_INSTALLED_EXTRAS"  # by this run, so that an install that does not help is not repeated
IS_QUICK = os.environ.get("TONNAGE_QUICK_INSTALL") == "1"

PINNED_TORCH_CUDA = 13  # the CUDA version of PyPI's build of the torch in constraints.txt
MIN_DRIVERS = {12: 525, 13: 580}  # by CUDA version


def main(mode: str, *words: str) -> int:
    if mode == "serve":
        from tonnage.cli.main import main as tonnage

        return tonnage(["serve", *words], on_missing_extra=install_and_restart)
    is_dev = mode == "dev"
    with stage("Installing the build tools"):
        pip("--no-compile", *PROJECT["build-system"]["requires"], "cmake", "ninja")
    with ThreadPoolExecutor() as pool:  # side by side, as pip keeps only one core busy
        compiled = pool.submit(compile_kernels, is_dev)
        with stage(f"Installing {'the development packages' if is_dev else 'the packages that serving needs'}"):
            install_requirements([*PROJECT["project"]["dependencies"], *(requirements("dev") if is_dev else ())])
        compiled.result()
    print("The command is .venv/bin/tonnage; `. .venv/bin/activate` puts it on your PATH.")
    return 0


def compile_kernels(is_dev: bool) -> None:
    with stage(f"Compiling the kernels for {'every processor (a few minutes)' if is_dev else 'this processor'}"):
        settings = {
            "build-dir": "build/editable",
            "cmake.define.TONNAGE_EMULATE": is_dev,
            "cmake.define.TONNAGE_NATIVE": not is_dev,
            "cmake.define.TONNAGE_QUICK": IS_QUICK,
        }
        flags = [f"--config-settings={name}={value}" for name, value in settings.items()]
        pip("--no-build-isolation", "--no-deps", "--editable", ".", *flags)
        # pip compiles none of an editable package, and with PYTHONDONTWRITEBYTECODE every start would.
        compileall.compile_dir(ROOT / "src", quiet=1)


def install_and_restart(extra: str) -> None:
    installed = os.environ.get(_INSTALLED, "").split()
    if extra not in installed:
        if extra == "cuda" and (problem := driver_problem()):
            sys.exit(f"tonnage: error: {problem}; or run on the CPU with ARGS='--device cpu'")
        with stage(f"Installing the {extra} packages"):
            install_requirements(requirements(extra))
        os.execve(sys.executable, sys.orig_argv, os.environ | {_INSTALLED: " ".join([*installed, extra])})


def requirements(extra: str) -> list[str]:
    found = []
    for line in PROJECT["project"]["optional-dependencies"][extra]:
        if line.startswith("tonnage["):
            others = line.removeprefix("tonnage[").removesuffix("]").split(",")
            found += [requirement for other in others for requirement in requirements(other)]
        else:
            found.append(line)
    return found


def install_requirements(lines: list[str]) -> None:
    if any(line.startswith("torch") for line in lines) and driver_version():
        if problem := driver_problem():
            print(f"warning: THE GPU WILL NOT WORK: {problem}", file=sys.stderr, flush=True)
        elif not installed_torch_cuda():
            # Take the CUDA build: === rules out one that is marked +cpu, even if it is installed.
            pip(torch_pin().replace("==", "==="))
    pip(*(["--no-compile"] if IS_QUICK else []), *lines)


def torch_pin() -> str:
    return next(pin for pin in (ROOT / "constraints.txt").read_text().split() if pin.startswith("torch=="))


def driver_problem() -> str | None:
    """Why the NVIDIA driver cannot run the torch that is installed, or else the one that would be."""
    driver, cuda = driver_version(), installed_torch_cuda() or PINNED_TORCH_CUDA
    if driver is None or driver >= MIN_DRIVERS.get(cuda, 0):
        return None
    problem = f"torch for CUDA {cuda} needs NVIDIA driver {MIN_DRIVERS[cuda]} or later, and this machine has {driver}"
    if driver < MIN_DRIVERS[12]:
        return f"{problem}: upgrade the driver"
    return f"{problem}: upgrade the driver, or first install PyTorch's CUDA 12 build of {torch_pin()} into .venv"


def driver_version() -> int | None:
    """None without an NVIDIA GPU."""
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    found = re.search(r"^(\d+)\.\d", answer.stdout, re.MULTILINE)  # a broken card has a line of words
    return int(found[1]) if found else None


def installed_torch_cuda() -> int | None:
    """None without torch, or with a build for CPUs. Importing it would take seconds."""
    if (spec := find_spec("torch")) is None or spec.origin is None:
        return None
    found = re.search(r"^cuda\b.*= '(\d+)\.", Path(spec.origin).with_name("version.py").read_text(), re.MULTILINE)
    return int(found[1]) if found else None


def pip(*words: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])  # for cmake and ninja
    done = subprocess.run(
        [*command, "--constraint", "constraints.txt", *words], cwd=ROOT, env=os.environ | {"PATH": path}, check=False
    )
    if done.returncode:
        sys.exit(done.returncode)


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    print(f"{title} ...\n", end="", flush=True)  # one write, as two stages may start together
    started = time.monotonic()
    yield
    print(f"{title}: done in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
