"""What the runner launches at real models' shapes compiles, and on three architectures fits the shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tonnage.kernels import cuda
from tonnage.spec.weights.formats import GGML_BLOCKS

pytestmark = pytest.mark.slow

SHARED_KIB = {75: 64, 86: 99, 90: 227}  # sm_80 is sm_86 with more of it, and sm_89 has the FP8 of sm_90


def launched_kernels():
    """Every Triton function that no other one calls."""
    paths = (path for path in Path(cuda.__file__).parent.rglob("*.py") if path.parent.name != "libraries")
    source = "".join(path.read_text() for path in paths)
    names = re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE)
    return {name for name in names if not re.search(rf"(?<![.\w])(?<!def ){name}\(", source)}


def run_compiler(request, module, *words, **variables):
    """In a process of its own, as Triton interprets or compiles for good once it is imported."""
    command = [sys.executable, "-m", f"tests.support.{module}", *words]
    cache = request.config.cache.mkdir(f"triton-{module}")
    environment = os.environ | variables | {"TRITON_CACHE_DIR": str(cache), "TRITON_DISABLE_LINE_INFO": "1"}
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.fixture(scope="module")
def compiled(request):
    """Shared memory is settled before the assembler runs, so that need not optimize."""
    return run_compiler(request, "compile_kernels", *map(str, SHARED_KIB), DISABLE_PTXAS_OPT="1")


def test_every_kernel_compiles(compiled):
    assert {kernel["kernel"] for kernel in compiled} == launched_kernels()
    assert {kernel["model"] for kernel in compiled} >= {f"GGUF {number}" for number in GGML_BLOCKS}
    assert [kernel for kernel in compiled if kernel["stages_lost"] or not kernel["binary_bytes"]] == []


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_the_kernels_fit_the_shared_memory(compiled, architecture):
    """Only GEMMs and attention choose their tiles by the chip. The others must fit the smallest."""
    tiled = {"_multiply", "attend_tiles"}
    kernels = [kernel for kernel in compiled if kernel["architecture"] == architecture]
    assert {kernel["kernel"] for kernel in kernels} >= tiled
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 1024 * SHARED_KIB[architecture if kernel["kernel"] in tiled else 75], kernel


# Instructions for each weight or score, a tenth above the counts of Triton 3.7.
CEILINGS = {"90:prefill": 13.1, "90:int4_zeros": 2.3, "86:int8": 3.1, "90:q4_k": 4.7, "86:q6_k": 4.1}


def test_the_hot_loops_stay_under_their_ceilings_and_off_the_stack(request):
    counts = run_compiler(request, "machine_code", *CEILINGS)
    assert [count["case"] for count in counts] == list(CEILINGS)
    for count in counts:
        assert count["instructions"] <= CEILINGS[count["case"]] and not count["stack_bytes"], count
