"""Each layout loads as exactly the weights that its library dequantizes."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.support.loading import assert_equal, loaded
from tests.support.quantized_models import FORMATS, awq_tensors, gptq_tensors, modelopt_tensors, quantize, rounded
from tests.support.tiny_models import build
from tonnage.kernels.cpu.builds import runnable_builds
from tonnage.runner.loader import tensor_files

BUILDS = ("reference", runnable_builds()[0])
ONE_OF_EACH_LAYOUT = (
    *("gptq, act-order", "awq", "w4a16, asymmetric", "w8a8, asymmetric", "fp8, per block", "mixed"),
    *("mixed floats", "modelopt nvfp4"),
)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_dense_model(quantized, kind):
    model = quantized("llama", kind)
    for name in BUILDS:
        assert_equal(loaded(model.folder, name), model.floats)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ONE_OF_EACH_LAYOUT)
@pytest.mark.parametrize("family", ["phi3", "deepseek_v3"])
def test_fused_modules_experts_and_matrices_kept_as_floats(quantized, family, kind):
    model = quantized(family, kind)
    for name in BUILDS:
        assert_equal(loaded(model.folder, name), model.floats)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ONE_OF_EACH_LAYOUT)
@pytest.mark.parametrize(("family", "gap_bytes"), [("phi3", 0), ("phi3", 1 << 20), ("deepseek_v3", 1 << 20)])
def test_in_many_small_pieces(quantized, monkeypatch, kind, family, gap_bytes):
    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 700)
    monkeypatch.setattr(tensor_files, "_CHEAP_GAP_BYTES", gap_bytes)
    model = quantized(family, kind)
    assert_equal(loaded(model.folder, buffer_bytes=2000), model.floats)


@pytest.mark.parametrize(
    "kind",
    [
        *("gptq v2", "gptq, whole rows", "awq", "w4a16, asymmetric", "w8a16", "fp8, per tensor", "fp8, per block"),
        *("mixed floats", "modelopt mixed"),
    ],
)
def test_a_ranks_share(quantized, kind):
    model = quantized("llama", kind)
    for name, rank in itertools.product(BUILDS, range(2)):
        assert_equal(loaded(model.folder, name, (rank, 2)), model.floats)


@pytest.mark.parametrize("kind", ["gptq, 8 bits", "awq", "w4a16, asymmetric"])
def test_parts_that_start_inside_a_word_of_zero_points(tmp_path, kind):
    sizes = {"qk_nope_head_dim": 22, "v_head_dim": 16, "num_hidden_layers": 1}
    model = quantize(build("deepseek_v2_lite", tmp_path / "plain", **sizes), tmp_path / "q", FORMATS[kind])
    assert_equal(loaded(model.folder), model.floats)


def test_act_order_as_compressed_tensors_used_to_save_it(plain, tmp_path):
    """The library has dropped it, so these are GPTQ's codes under its names."""
    model = quantize(plain("llama"), tmp_path / "q", FORMATS["w4a16"])
    tensors = model.stored.tensors
    for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
        weight = f"{module}.weight"
        packed, model.floats[weight] = gptq_tensors(model.floats[weight], 4, 32, True, True, "gptq_v2")
        own = {
            "weight_packed": packed["qweight"].T,
            "weight_scale": packed["scales"].T,
            "weight_g_idx": packed["g_idx"],
        }
        tensors |= {f"{module}.{name}": tensor for name, tensor in own.items()}
    config = model.stored.config
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    model.stored.rewrite(config, tensors)
    assert_equal(loaded(model.folder), model.floats)


# The rest need libraries that pin another torch, or that are large. docs/quantization.md says how to run them.


def linear_of(weight):
    linear = torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight.data = weight
    return linear


@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("sym", "desc_act"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, -1), (8, 64)])
def test_the_gptq_packer_is_gptqmodels(bits, group_size, sym, desc_act, checkpoint_format):
    qlinear = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    weight = torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
    _, scales, zeros, groups, _ = rounded(weight, bits, group_size, sym, desc_act)
    tensors, floats = gptq_tensors(weight, bits, group_size, sym, desc_act, checkpoint_format)
    module = qlinear.TorchLinear(bits, group_size, sym, desc_act, in_features=128, out_features=96)
    module.pack_original(linear_of(floats), scales.float(), zeros.float(), groups.int())
    assert torch.equal(module.dequantize_weight().T, floats.half())
    if checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    for name, tensor in tensors.items():
        assert torch.equal(getattr(module, name), tensor), name


def test_the_awq_packer_is_autoawqs():
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    weight = torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
    _, scales, zeros, _, _ = rounded(weight, 4, 32, sym=False)
    tensors, floats = awq_tensors(weight, 32)
    module = gemm.WQLinear_GEMM.from_linear(linear_of(floats), 4, 32, scales=scales.T.float(), zeros=zeros.T)
    for name, tensor in tensors.items():
        assert torch.equal(getattr(module, name), tensor), name
    assert torch.equal(gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 32).T, floats.half())


@pytest.mark.parametrize(("layout", "name"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")])
@pytest.mark.parametrize(("bits", "sym"), [(4, True), (8, True), (4, False)])
def test_the_gptq_packer_is_auto_rounds(layout, name, bits, sym):
    qlinear = pytest.importorskip(f"auto_round_extension.torch.{name}")
    weight = torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
    _, scales, zeros, _, _ = rounded(weight, bits, 32, sym)
    tensors, floats = gptq_tensors(weight, bits, 32, sym, False, layout)
    module = qlinear.QuantLinear(bits, 32, 128, 96, bias=False)
    module.device = "cpu"
    module.pack(linear_of(floats), scales.float(), zeros.float(), device="cpu")
    assert torch.equal(module.qweight, tensors["qweight"]) and torch.equal(module.scales, tensors["scales"])
    if sym or layout == "gptq_v2":  # in the first layout, it cannot save a zero point of 0
        assert torch.equal(module.qzeros, tensors["qzeros"])
        torch.testing.assert_close(module(torch.eye(128)).T, floats, rtol=1e-3, atol=0)


def test_the_nvfp4_packer_is_modelopts():
    nvfp4 = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    weight = torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
    tensors, floats = modelopt_tensors(weight, "NVFP4")
    packed, scales, whole = nvfp4.quantize(weight, 16)
    assert torch.equal(scales.float(), tensors["weight_scale"].float()) and whole == tensors["weight_scale_2"]
    for codes in (packed, nvfp4(weight.shape, torch.float32, tensors["weight"])):
        assert torch.equal(codes.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16}), floats)
