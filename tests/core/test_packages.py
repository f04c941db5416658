"""An installation that lacks something works as far as it can, and says what is missing."""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from scripts import install
from tests.soak.tiny_llama import write_tiny_llama
from tonnage.cli.main import main
from tonnage.core.packages import EXTRAS, MissingExtraError, require_extra

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/glm-4-9b-chat"
NO_KERNELS = 'sys.modules["tonnage.kernels.cpu._portable"] = None'
NO_LINUX = f"""
{NO_KERNELS}
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "uvloop"]))
del os.sched_getaffinity, os.O_TMPFILE, os.fork
def hide_proc(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])
sys.addaudithook(hide_proc)
"""


def tonnage(hiding, *words):
    program = f"import os, sys\n{hiding}\nfrom tonnage.cli.main import main\nsys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True, cwd=ROOT)


def test_the_table_of_extras_is_that_of_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = {extra: {re.match(r"[\w-]+", line)[0] for line in install.requirements(extra)} for extra in declared}
    assert names.pop("dev") > {"pytest", "ray", "torch"}
    names["cuda"] -= {"humming-kernels", "fla-core", "cuda-toolkit"}  # a GPU runs without these
    assert names == {extra: set(packages) for extra, packages in EXTRAS.items()}


def test_the_gpus_torch_and_triton_have_upper_bounds():
    lines = [line for line in install.requirements("cuda") if line.startswith(("torch", "triton"))]
    assert len(lines) == 2 and all("<" in line for line in lines)


def test_a_missing_package_is_named_with_its_command(monkeypatch):
    require_extra("vision", "seeing")
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(MissingExtraError, match=r"^seeing needs pillow: run `pip install pillow`, or do without$"):
        require_extra("vision", "seeing", otherwise="do without")


def test_make_serve_is_told_which_extra_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    asked = []
    assert main(["chat", str(write_tiny_llama(tmp_path)), "-pp", "2"], asked.append) == 2
    assert asked == ["parallel"]


@pytest.mark.parametrize(
    ("driver", "built_for", "outcome"),
    [
        ("580.65.06", "None", "replaced"),
        ("Unknown Error\n590.44", "'13.0'", "kept"),
        ("570.86.15", "'12.6'", "kept"),
        (
            "570.86.15",
            "None",
            "needs NVIDIA driver 580 or later, and this machine has 570.*CUDA 12 build.*--device cpu",
        ),
        ("470.57.02", "'12.6'", "needs NVIDIA driver 525 .*upgrade the driver; or run"),
    ],
)
def test_the_driver_is_checked_before_torch_is_installed(tmp_path, monkeypatch, driver, built_for, outcome):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{driver}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "version.py").write_text(f"__all__ = ['cuda']\ncuda: Optional[str] = {built_for}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install, "find_spec", lambda _: mock.Mock(origin=str(tmp_path / "__init__.py")))
    monkeypatch.setattr(install, "pip", pip := mock.Mock())
    monkeypatch.setattr("os.execve", mock.Mock())
    if outcome in ("replaced", "kept"):
        install.install_and_restart("cuda")
        assert ("torch===" in str(pip.call_args_list)) == (outcome == "replaced")
    else:
        with pytest.raises(SystemExit, match=outcome):
            install.install_and_restart("cuda")
        assert not pip.called


@pytest.mark.parametrize("words", [("plan", EXAMPLE), ("doctor", ROOT / "examples/vllm.log")])
def test_plan_and_doctor_need_neither_kernels_nor_linux(words):
    done = tonnage(NO_LINUX, *words, "--gpu", 4090)
    assert (done.returncode, done.stderr) == (0, "") and "tonnage serve" in done.stdout


@pytest.mark.parametrize(
    ("hiding", "command", "said"),
    [(NO_LINUX, "serve", "needs Linux"), (NO_LINUX, "plan", "--gpu NAME"), (NO_KERNELS, "serve", "C++20 compiler")],
    ids=["serve without Linux", "plan without Linux", "serve without kernels"],
)
def test_what_cannot_work_says_what_is_missing(tmp_path, hiding, command, said):
    done = tonnage(hiding, command, write_tiny_llama(tmp_path), "--port", 0)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and said in line


@pytest.mark.slow
def test_without_a_compiler_the_package_is_built_without_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    build = f"from scikit_build_core.build import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "tonnage/cli/plan.py" in names and not [name for name in names if name.endswith(".so")]
    assert {f"tonnage/cli/shim/{name}" for name in ("bin/vllm", "vllm-0.35.0.egg-info")} <= set(names)
