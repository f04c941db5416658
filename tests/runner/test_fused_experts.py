"""Experts load the same from fused tensors, in each layout, as from a module for each."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.loading import assert_equal, loaded
from tests.support.model_runs import prepare
from tests.support.quantized_models import FORMATS, modelopt_tensors, quantize
from tests.support.tiny_models import TinyModel, build
from tonnage.core.errors import InputError
from tonnage.runner.loader.checkpoint import Checkpoint, read_float32
from tonnage.spec.traversal import map_matrices

EXPERTS = "model.layers.1.mlp.experts"


def fused(model, folder, change=lambda name, tensor: tensor):
    """A copy with the tensors that transformers holds in memory."""
    copy = TinyModel(shutil.copytree(model.folder, folder), model.reference)
    held = model.reference.state_dict()
    copy.rewrite(tensors={name: change(name, t) if t.ndim == 3 else t for name, t in held.items()})
    return copy


def assert_same_weights(folder, other, **options):
    ours, theirs = loaded(folder, **options), loaded(other, **options)
    assert any(matrix.count > 1 for matrix in ours)
    assert all(torch.equal(ours[matrix], theirs[matrix]) for matrix in theirs)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(96, 64), (64, 64), (128, 64)], ids=["oblong", "down", "gate_up"])
def test_either_orientation_loads_on_each_rank_even_if_a_tensor_is_square(tmp_path, transposed, hidden, inner):
    model = build("qwen3_moe", tmp_path / "a", num_hidden_layers=2, hidden_size=hidden, moe_intermediate_size=inner)
    copy = fused(model, tmp_path / "b", lambda _, tensor: tensor.mT if transposed else tensor)
    for share in [(0, 1), (1, 2)]:
        assert_same_weights(copy.folder, model.folder, share=share, buffer_bytes=4096)


def test_mixtral_is_found_under_the_names_of_transformers_5(plain, tmp_path):
    assert_same_weights(fused(plain("mixtral"), tmp_path / "b").folder, plain("mixtral").folder)


def test_gemma_4_is_found_under_the_names_of_its_quantized_copies(plain, tmp_path):
    model = fused(plain("gemma4_moe"), tmp_path / "b")
    tensors = {name: tensor for name, tensor in plain("gemma4_moe").tensors.items() if ".experts." not in name}
    for name, tensor in plain("gemma4_moe").tensors.items():
        parent, found, stem = name.partition(".experts.")
        names = ["gate_proj", "up_proj"] if stem == "gate_up_proj" else [stem]
        for expert, weight in enumerate(tensor if found else ()):
            parts = zip(names, weight.chunk(len(names)), strict=True)
            tensors |= {f"{parent}.moe.experts.{expert}.{own}.weight": part for own, part in parts}
    model.rewrite(tensors=tensors)
    assert_same_weights(model.folder, plain("gemma4_moe").folder)


@pytest.mark.parametrize("transposed", [False, True])
def test_interleaved_gate_and_up_with_biases(plain, tmp_path, transposed):
    model = fused(plain("qwen3_moe"), tmp_path / "b", lambda _, tensor: tensor.mT if transposed else tensor)
    weight = model.reference.state_dict()[f"{EXPERTS}.gate_up_proj"]
    biases = {f"{EXPERTS}.gate_up_proj_bias": torch.randn(8, 128), f"{EXPERTS}.down_proj_bias": torch.randn(8, 96)}
    model.rewrite(tensors=model.tensors | biases)
    files, spec, _, _ = prepare(model.folder)
    spec = replace(map_matrices(spec, lambda m: replace(m, bias=m.count > 1)), interleaved_gate_up=True)
    with closing(Checkpoint(files.name, files.weight_paths(), spec)) as source:
        for part, name in enumerate(["gate_proj", "up_proj"]):
            bias = read_float32(source, f"{EXPERTS}.5.{name}.bias", (32,), 32)
            assert bias.tolist() == biases[f"{EXPERTS}.gate_up_proj_bias"][5, part::2][32:].tolist()
            rows = read_float32(source, f"{EXPERTS}.5.{name}.weight", (2, 96), 3 * 96)
            assert rows.tolist() == weight[5, part::2][3:5].tolist()


def test_mxfp4_blocks_are_what_transformers_dequantizes(plain, tmp_path):
    model, generator = fused(plain("qwen3_moe"), tmp_path / "b"), torch.Generator().manual_seed(0)
    tensors, floats = model.tensors, plain("qwen3_moe").tensors
    for stem, names in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        experts, outputs, inputs = tensors.pop(f"{EXPERTS}.{stem}").shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        scales = torch.randint(110, 130, blocks.shape[:-1], generator=generator).byte()
        tensors |= {f"{EXPERTS}.{stem}_blocks": blocks, f"{EXPERTS}.{stem}_scales": scales}
        for expert, weight in enumerate(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT):
            floats |= {
                f"{EXPERTS}.{expert}.{n}.weight": w for n, w in zip(names, weight.chunk(len(names)), strict=True)
            }
    model.rewrite(model.config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)
    for name in ("reference", "portable"):
        assert_equal(loaded(model.folder, name, (1, 2)), floats)


@pytest.mark.parametrize("transposed", [False, True])
def test_modelopts_fused_nvfp4(plain, tmp_path, transposed):
    model = fused(plain("qwen3_moe"), tmp_path / "b")
    tensors, floats = model.tensors, plain("qwen3_moe").tensors
    for stem, names in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        experts = [modelopt_tensors(weight, "NVFP4") for weight in tensors[f"{EXPERTS}.{stem}"]]
        for key in experts[0][0]:
            stacked = torch.stack([own[key] for own, _ in experts])
            name = f"{EXPERTS}.{stem}" + ("" if key == "weight" else f"_{key}")
            tensors[name] = stacked.mT if transposed and stacked.ndim == 3 else stacked
        for expert, (_, weight) in enumerate(experts):
            floats |= {
                f"{EXPERTS}.{expert}.{n}.weight": w for n, w in zip(names, weight.chunk(len(names)), strict=True)
            }
    model.rewrite(model.config | {"quantization_config": {"quant_algo": "NVFP4"}}, tensors)
    assert_equal(loaded(model.folder, share=(1, 2)), floats)


@pytest.mark.parametrize("kind", ["w4a16", "w4a16, asymmetric", "w8a8 fp8, per channel", "nvfp4"])
def test_compressed_tensors_fused_experts(plain, tmp_path, kind):
    """As in the 4-bit copies of Gemma 4, `gate_up_proj_packed` stacks each expert's `weight_packed`."""
    model = quantize(plain("qwen3_moe"), tmp_path / "q", FORMATS[kind])
    tensors, first = model.stored.tensors, f"{EXPERTS}.0.down_proj.weight"
    for suffix in [name.removeprefix(first) for name in tensors if name.startswith(first)]:
        for stem, names in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
            experts = [torch.cat([tensors.pop(f"{EXPERTS}.{e}.{n}.weight{suffix}") for n in names]) for e in range(8)]
            tensors[f"{EXPERTS}.{stem}{suffix}"] = torch.stack(experts)
    model.stored.rewrite(tensors=tensors)
    assert_equal(loaded(model.folder, share=(1, 2)), model.floats)


@pytest.mark.parametrize(("name", "rows"), [("qwen3_moe", 40), ("gpt_oss", 16)], ids=["straddling", "interleaved"])
def test_a_block_of_scales_that_gate_and_up_share_is_refused(plain, tmp_path, name, rows):
    model = fused(plain(name), tmp_path / "b")
    model.rewrite(model.config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [rows, 32]}})
    with pytest.raises(InputError, match=f"gate_up_proj, outputs of gate and up share .* in runs of {rows}"):
        loaded(model.folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, t: t.mT if "down" in name else t, r"down_proj has shape \[8, 64, 96\], which does not fit"),
        (lambda name, t: t[:7], r"gate_up_proj has shape \[7, 128, 96\]"),
        (lambda name, t: t.int(), r"a part of model.layers.1.mlp.experts.gate_up_proj, is 'I32'"),
    ],
)
def test_a_misshapen_fused_tensor_is_refused_by_name(plain, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        loaded(fused(plain("qwen3_moe"), tmp_path / "b", change).folder)


def test_a_checkpoint_with_both_layouts_is_refused(plain, tmp_path):
    model = fused(plain("qwen3_moe"), tmp_path / "b")
    model.rewrite(tensors=model.tensors | plain("qwen3_moe").tensors)
    with pytest.raises(InputError, match=rf"both {EXPERTS}.gate_up_proj and {EXPERTS}.0.gate_proj.weight"):
        loaded(model.folder)
