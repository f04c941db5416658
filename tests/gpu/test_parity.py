"""Whole models, and kernels at the shapes of real ones, against their references."""

import numpy as np
import pytest
import torch

from benchmarks.gpu import first_gpu
from tests.kernels.test_attention import assert_close, prefill_then_decode
from tests.kernels.test_linear import FORMATS, tolerance
from tests.support.experts_off import BEHIND_A_GPU, MIXTURES, generate_with_experts_off
from tests.support.kernel_rig import both, matrix_of, relative_error
from tests.support.model_runs import NEW_TOKENS, PROMPT_LENGTHS, TOLERANCE, generate, largest_error, spilling
from tests.support.tiny_models import build
from tests.support.triton_rig import ON_GPU
from tonnage.kernels.interface import SampleRequest
from tonnage.spec.sublayers.caches import HeadShape

pytestmark = pytest.mark.slow

FAMILIES = ("llama", "smollm3", "qwen3_moe", "gemma2", "gemma3", "phi3", "deepseek_v3", "minimax", "gpt_oss")
FAMILIES += ("gemma4", "gemma4_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe_vision")
LENGTHS, STEPS = (PROMPT_LENGTHS, NEW_TOKENS) if ON_GPU else ((2,), 2)
SMALLER = {} if ON_GPU else {"num_hidden_layers": 1, "num_key_value_heads": 1}


def cases(*values):
    """The interpreter takes the first."""
    return values if ON_GPU else values[:1]


def error_of(model, **options):
    return largest_error(model, generate(model.folder, LENGTHS, new_tokens=STEPS, device="cuda", **options).sequences)


@pytest.mark.parametrize("name", cases(*FAMILIES))
@pytest.mark.parametrize("eager", cases(False, True))
def test_a_family_matches_transformers(tmp_path, name, eager):
    assert error_of(build(name, tmp_path, **SMALLER), enforce_eager=eager) < TOLERANCE


@pytest.mark.parametrize(("dtype", "rounding"), cases((torch.float16, 0.06), (torch.bfloat16, 0.5)))
def test_sixteen_bits_differ_only_by_rounding(tmp_path, dtype, rounding):
    if dtype == torch.bfloat16 and not first_gpu().has_bf16:
        pytest.skip("this GPU has no bf16")
    assert error_of(build("llama", tmp_path, dtype, **SMALLER)) < rounding


@pytest.mark.parametrize("name", cases("llama", "deepseek_v3", "gemma4", "gpt_oss", "qwen3_next"))
@pytest.mark.parametrize("tier", cases("host", "disk"))
def test_spilled_pages_and_streamed_weights_change_nothing(tmp_path, name, tier):
    model = build(name, tmp_path / "model", **SMALLER)
    options = spilling(model.folder, offload_weight_bytes=1 << 30)
    if tier == "disk":
        options |= {"kv_host_bytes": 0, "kv_disk_bytes": options["kv_host_bytes"]}
    run = generate(model.folder, LENGTHS, new_tokens=STEPS, device="cuda", **options)
    assert run.stats.weight_read_bytes_total and (run.stats.spill_read_bytes_total or not ON_GPU)
    assert largest_error(model, run.sequences) < TOLERANCE


@pytest.mark.parametrize("name", cases(*MIXTURES))
@pytest.mark.parametrize("place", cases(*BEHIND_A_GPU))
def test_experts_off_the_device_change_nothing(tmp_path, name, place):
    model = build(name, tmp_path / "model", **SMALLER)
    run = generate_with_experts_off(model.folder, tmp_path, LENGTHS, device="cuda", **BEHIND_A_GPU[place])
    assert largest_error(model, run.sequences) < TOLERANCE


@pytest.mark.parametrize(
    ("shape", "query_heads", "dtype"),
    cases(
        (HeadShape(2, 128), 8, "fp16"),
        (HeadShape(8, 128), 32, "bf16"),
        (HeadShape(4, 128), 28, "fp8_e4m3"),
        (HeadShape(4, 96), 4, "bf16"),
        (HeadShape(2, 256), 4, "int8"),
        (HeadShape(2, 512), 16, "bf16"),
        (HeadShape(1, 576, 512), 16, "bf16"),
        (HeadShape(1, 576, 512), 48, "fp8_e4m3"),
    ),
    ids=str,
)
def test_attention_with_the_heads_of_real_models(shape, query_heads, dtype):
    steps = ([700, 1, 31], [9, 133, 1], [1, 1, 1], [1]) if ON_GPU else ([3],)
    assert_close("triton", dtype, prefill_then_decode(shape, dtype, steps=steps, query_heads=query_heads, scale=0.05))


@pytest.mark.parametrize("form", cases("int4", *(form for form in FORMATS if form not in ("int4", "fp16", "fp32"))))
@pytest.mark.parametrize(("rows", "dtype"), cases((1, "bf16"), (9, "fp16"), (40, "bf16"), (300, "bf16")))
def test_products_with_the_rows_of_real_models(form, rows, dtype):
    size = 4096 if ON_GPU else 128

    def scenario(rig):
        out, matrix = rig.normal(rows, size), rig.matrix(matrix_of(size, size, FORMATS[form]), dtype)
        rig.calls.linear(rig.tensor([rows]), out, rig.normal(rows, size), matrix, norm=rig.norm(size), update="add")
        return rig.run(out)[0]

    assert relative_error(*both("triton", scenario)) < tolerance("triton", dtype)


def test_sampling_from_a_real_vocabulary():
    def scenario(rig):
        logits = rig.tensor(rig.random.normal(0, 4, (2, 128256 if ON_GPU else 300)))
        requests = [
            SampleRequest(-1, 3, 0.37, 0.8, top_p=0.9),
            SampleRequest(-1, 3, 0.81, 1.0, 40, history=np.arange(200, dtype=np.int32)),
        ]
        return [(result.token, result.rank, result.top_tokens) for result in rig.sample(logits, requests)]

    actual, expected = both("triton", scenario)
    assert actual == expected
