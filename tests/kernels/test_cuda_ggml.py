"""ggml's types on the Triton kernels, against the `gguf` package. test_cuda.py has their embeddings."""

import pytest

from tests.kernels import test_linear as linear
from tests.support.kernel_rig import both, matrix_of, relative_error
from tests.support.self_testing import cases_of, check_on, tiny
from tests.support.triton_rig import triton_backend
from tonnage.cli.selftest.samples import EXPERTS, SAMPLES
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice, builtin
from tonnage.kernels.cuda.device import open_device
from tonnage.spec.weights.formats import GGML_BLOCKS, Ggml
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

pytest.importorskip("gguf")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ROUNDING = {"bf16": 1e-2, "fp16": 1.5e-3, "fp32": 1e-5}


def assert_multiplies(number, dtype, rows, inputs):
    def scenario(rig):
        out, matrix = rig.normal(rows + 1, 45), rig.matrix(matrix_of(45, inputs, Ggml(number), bias=True), dtype)
        rig.calls.linear(rig.tensor([rows]), out, rig.tensor(rig.random.normal(1, 1, (rows + 1, inputs))), matrix)
        return rig.run(out)[0]

    actual, expected = both("triton", scenario)
    assert relative_error(actual, expected) < ROUNDING[dtype]
    assert (actual[-1] == expected[-1]).all(), "the row past the count was touched"


@pytest.mark.parametrize("number", GGML_BLOCKS)
def test_few_rows_in_fp16_with_a_ragged_last_turn(number):
    assert_multiplies(number, "fp16", 3, 512 + GGML_BLOCKS[number].columns)


@pytest.mark.parametrize(
    ("number", "dtype", "rows", "inputs"),
    [
        ("q4_k", "bf16", 11, 1024),
        ("q6_k", "bf16", 1, 512),
        ("q5_1", "bf16", 70, 96),
        ("q3_k", "fp32", 2, 256),
        ("q5_k", "fp16", 260, 256),
    ],
    ids=["split inputs", "the longest codes in bf16", "larger tiles", "no tensor cores", "unpacked"],
)
def test_each_way_to_multiply(number, dtype, rows, inputs):
    assert_multiplies(number, dtype, rows, inputs)


@pytest.mark.parametrize(("number", "choice"), [("q5_k", builtin()), ("iq4_nl", KernelChoice())])
def test_experts_each_have_their_own_blocks(monkeypatch, number, choice):
    monkeypatch.setattr(triton_backend()._device, "choice", choice)
    linear.test_experts_each_have_their_own_scales("triton", number)


def test_tokens_outside_a_share_of_the_table_are_zeros():
    def scenario(rig):
        out, share = rig.normal(4, 256), Matrix((ModuleSlice("m", 40, 50, 200, quantized=Ggml("q6_k")),), 256)
        rig.calls.embed(rig.tensor([4]), out, rig.tensor([49, 50, 89, 90]), rig.matrix(share))
        return rig.run(out)[0]

    actual, expected = both("triton", scenario)
    assert actual.any(axis=1).tolist() == [False, True, True, False] and (actual == expected).all()


def test_the_samples_multiply_by_every_type():
    cases = [case for sample in SAMPLES if sample.gguf_types for case in cases_of(tiny(sample))]
    matrices = [matrix for case in cases for layer in case.spec.layers for matrix in layer.weights]
    formats = {matrix.quantized for matrix in matrices if isinstance(matrix, Matrix)}
    assert formats >= set(map(Ggml, GGML_BLOCKS))


def test_the_self_test_passes_a_table_that_came_through_the_loader():
    case = cases_of(tiny(EXPERTS.as_gguf("q4_k"), 2, 8))[-2]
    assert case.name == "the embedding" and check_on(CudaBackend(open_device(), case.plan.buffers), case) is None
