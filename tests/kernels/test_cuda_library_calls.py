"""The real libraries accept our calls, and a sample of Humming's kernels compiles. No numbers are checked."""

import ast
import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.real_shapes import FORMATS, MODELS, matrices
from tonnage.kernels.cuda.libraries import sizes
from tonnage.kernels.cuda.libraries.calls import CudaLibraries
from tonnage.spec.weights.layout import matrix_sections, spare_bytes

pytestmark = pytest.mark.slow

ARCHITECTURES = (86, 89, 90, 120)
EVERY = len(ARCHITECTURES)  # so each matrix is offered on one of them


@pytest.fixture(scope="module")
def lines(request):
    """In a process of its own, where Triton compiles, and Humming's device query is replaced."""
    command = [sys.executable, "-m", "tests.support.absent_humming", *map(str, (EVERY, 1, *ARCHITECTURES))]
    names = ("TRITON_CACHE_DIR", "HUMMING_CACHE_DIR", "HUMMING_TMP_DIR")
    environment = os.environ | {name: str(request.config.cache.mkdir(name.lower())) for name in names}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    run = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_humming_accepts_real_shapes_and_compiles(lines, architecture):
    own = [line for line in lines if line["architecture"] == architecture]
    offered = [line for line in own if "accepted" in line]
    assert all(line["accepted"] for line in offered)
    assert {line["format"] for line in offered} == set(FORMATS)
    assert [line["binary_bytes"] > 0 for line in own if "tile" in line] == [True]


def test_the_sample_has_every_model(lines):
    assert {line["model"] for line in lines if "model" in line} == set(MODELS)


def test_our_kernels_around_the_libraries_compile(lines):
    names = {"_round_to_fp8", "_pad_routes", "_gather_keys", "_merge_slab", "_stage_delta_inputs", "_copy_state"}
    assert {line["kernel"] for line in lines if "kernel" in line and line["binary_bytes"]} == names


def test_every_real_matrix_suits_humming_and_hardly_grows():
    for spec in (each for model in MODELS for form in FORMATS for each in matrices(model, form)):
        assert sizes.humming_takes(spec, "bf16"), spec
        assert spare_bytes(spec) < 0.025 * matrix_sections(spec, "bf16")[0], spec


@pytest.mark.parametrize("window", [None, 64])
def test_torch_knows_our_attention_calls(window):
    """Its meta kernels check only the arguments' names and types, and give the results' shapes."""
    q, k = (torch.empty(rows, heads, 128, dtype=torch.bfloat16, device="meta") for rows, heads in ((200, 32), (300, 8)))
    bounds, libraries = torch.empty(2, dtype=torch.int32, device="meta"), CudaLibraries()
    flash = libraries.flash_attention(q, k, k, (bounds, bounds), 0.1, True, window)
    for out, lse in (flash, libraries.cudnn_attention(q, k, k, 0.1)):
        assert (out.shape, lse.shape, lse.dtype) == (q.shape, (32, 200), torch.float32)


def test_fla_has_the_arguments_that_we_pass():
    """It would take a misspelled one in silence. Its source is read, as importing it takes seconds."""
    source = importlib.metadata.distribution("fla-core").locate_file("fla/ops/gated_delta_rule/chunk.py").read_text()
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    names = [argument.arg for argument in functions["chunk_gated_delta_rule"].args.args]
    assert names[:5] == ["q", "k", "v", "g", "beta"]
    assert {"initial_state", "output_final_state", "state_v_first"} <= set(names)
