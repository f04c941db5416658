"""A checkpoint that is not what its quantization settings promise is refused by name."""

import json
import math
import re

import pytest
import torch

from tests.support.loading import assert_equal, loaded
from tests.support.quantized_models import FORMATS, quantize
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import read_header
from tonnage.core.options import Options
from tonnage.models.registry import load_spec
from tonnage.runner.loader.checkpoint import Checkpoint

MODULE = "model.layers.1.mlp.down_proj"


@pytest.fixture
def own(plain, tmp_path):
    """A quantized Llama that the test may change."""
    return lambda kind: quantize(plain("llama"), tmp_path / "q", FORMATS[kind])


def open_checkpoint(folder):
    """What happens before any memory is allocated."""
    files = ModelFiles.open(str(folder))
    Checkpoint(files.name, files.weight_paths(), load_spec(files, Options())).close()


def change(model, name, edit):
    tensors = {key: tensor.clone() for key, tensor in model.stored.tensors.items()}
    tensors[f"{MODULE}.{name}"] = edit(tensors.get(f"{MODULE}.{name}"))
    model.stored.rewrite(tensors=tensors)


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gptq, act-order", ["qweight", "qzeros", "scales", "g_idx"]),
        ("awq", ["qweight", "qzeros", "scales"]),
        ("w4a16, asymmetric", ["weight_packed", "weight_scale", "weight_zero_point"]),
        ("w8a8, asymmetric", ["weight", "weight_scale", "weight_zero_point"]),
        ("fp8, per tensor", ["weight", "weight_scale"]),
        ("modelopt nvfp4", ["weight", "weight_scale", "weight_scale_2"]),
        ("nvfp4", ["weight_packed", "weight_global_scale"]),
        ("mxfp4", ["weight_scale"]),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_of_another_type(own, kind, names):
    model = own(kind)
    tensors = {key: tensor.clone() for key, tensor in model.stored.tensors.items()}
    for name in (f"{MODULE}.{name}" for name in names):
        others, right = {key: tensor for key, tensor in tensors.items() if key != name}, tensors[name]
        for added, message in [
            ({}, f"lacks the tensor '{name}'"),
            ({name: torch.stack([right, right])}, f"{name} has shape"),
            ({name: torch.zeros(right.shape, dtype=torch.int16)}, f"{name} is 'I16'; it should be"),
        ]:
            model.stored.rewrite(tensors=others | added)
            with pytest.raises(InputError, match=re.escape(message)):
                open_checkpoint(model.folder)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gptq", {"bits": 8}, r"q_proj\.qweight has shape \[12, 128\], not \[24, 128\]"),
        ("gptq", {"group_size": 64}, r"q_proj\.qzeros has shape \[3, 16\], not \[2, 16\]"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, r"q_proj\.qweight has shape"),
        ("modelopt nvfp4", {"quant_algo": "FP8"}, r"q_proj\.weight is 'U8'; it should be F8_E4M3"),
        ("modelopt nvfp4", {"quant_algo": "MXFP4"}, r"q_proj\.weight_scale is 'F8_E4M3'; it should be U8"),
        ("nvfp4", {"ignore": ["lm_head", "re:.*o_proj"]}, r"holds model\.layers\.0\.self_attn\.o_proj as quantized"),
        ("nvfp4", {"ignore": []}, "holds lm_head as floats, but its config describes it as quantized"),
        ("awq", {"modules_to_not_convert": ["o_proj"]}, r"holds model\.layers\.0\.self_attn\.o_proj as quantized"),
        ("fp8, per block", {"ignored_layers": ["up_proj"]}, r"holds model\.layers\.0\.mlp\.up_proj as quantized"),
        ("fp8, per block", {"weight_block_size": None}, r"weight_scale_inv has shape \[2, 2\], not \[1, 1\]"),
    ],
)
def test_settings_of_another_checkpoint(own, kind, settings, message):
    model = own(kind)
    model.change_settings(**settings)
    with pytest.raises(InputError, match=message):
        open_checkpoint(model.folder)


@pytest.mark.parametrize("kind", ["gptq", "awq"])
def test_a_module_may_be_floats_though_the_settings_do_not_list_it(own, kind):
    model = own(kind)
    others = {name: tensor for name, tensor in model.stored.tensors.items() if not name.startswith(MODULE)}
    model.stored.rewrite(tensors=others | {f"{MODULE}.weight": model.floats[f"{MODULE}.weight"]})
    assert_equal(loaded(model.folder), model.floats)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gptq, 8 bits", {"sym": True}, "qzeros holds zero points that are not the middle.*set sym to false"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros holds zero points that are not the middle"),
        ("awq", {"zero_point": False}, "qzeros holds zero points that are not the middle.*set zero_point to true"),
        ("gptq, act-order", {"desc_act": False}, "g_idx reorders the columns.*set desc_act to true"),
        ("gptq, act-order", {"static_groups": True}, "g_idx reorders the columns"),
    ],
)
def test_values_that_contradict_the_settings(own, kind, settings, message):
    model = own(kind)
    model.change_settings(**settings)
    with pytest.raises(InputError, match=message):
        loaded(model.folder)


@pytest.mark.parametrize(
    ("kind", "name", "edit", "message"),
    [
        ("gptq, act-order", "g_idx", torch.zeros_like, "does not put 64 columns in each group"),
        ("gptq, act-order", "g_idx", lambda t: with_last(t, -1), "does not put 64 columns in each group"),
        ("gptq, act-order", "bias", lambda t: with_last(t, 0.5), "is not all zeros"),
        ("gptq", "scales", lambda t: with_last(t, 256), "holds a scale of 256;"),
        ("awq", "scales", lambda t: with_last(t, -math.inf), "holds a scale of inf;"),
        ("fp8, per block", "weight_scale_inv", lambda t: with_last(t, math.nan), "holds a scale of nan;"),
        ("nvfp4", "weight_scale", lambda t: with_last(t, math.nan), "holds a scale of nan, outside 0 to 448"),
        ("nvfp4", "weight_scale", lambda t: with_last(t, -2), "holds a scale of -2, outside"),
        ("mxfp4", "weight_scale", lambda t: with_last(t, 255), "holds a scale of nan, outside"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "is 0, which is no scale"),
        ("modelopt nvfp4", "weight_scale_2", lambda t: t * math.inf, "is inf, which is no scale"),
        ("w8a8", "weight_zero_point", lambda _: torch.ones(96, 1, dtype=torch.int8), "is not all zeros"),
        ("w4a16", "weight_g_idx", lambda _: torch.arange(160) % 5, "reorders the columns.*actorder"),
    ],
)
def test_values_that_cannot_be_kept(own, kind, name, edit, message):
    model = own(kind)
    change(model, name, edit)
    with pytest.raises(InputError, match=f"{MODULE}.{name} {message}"):
        loaded(model.folder)


@pytest.mark.parametrize(
    ("kind", "name", "edit"),
    [
        ("w8a8", "weight_zero_point", lambda _: torch.zeros(96, 1, dtype=torch.int8)),
        ("w8a8", "weight_scale", lambda t: t.flatten().bfloat16()),
        ("w4a16", "k_scale", lambda _: torch.tensor([0.1])),
        ("fp8, per tensor", "weight_scale", lambda t: t.reshape(1)),
        ("gptq, act-order", "g_idx", lambda t: t.long()),
    ],
)
def test_what_other_versions_of_the_libraries_save(own, kind, name, edit):
    model = own(kind)
    change(model, name, edit)
    assert_equal(loaded(model.folder), model.floats)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("auto-round", {"extra_config": {".*k_proj": {"bits": 8, "group_size": 64, "sym": False}}}),
        ("modelopt fp8", {"ignore": ["mtp*"]}),
    ],
)
def test_modules_that_a_tool_left_as_floats_without_saying_so(own, kind, settings):
    model = own(kind)
    model.change_settings(**settings)
    assert_equal(loaded(model.folder), model.floats)


def test_an_old_gptq_checkpoint_with_no_g_idx_and_its_settings_beside_the_config(own):
    model = own("gptq")
    config = model.stored.config
    del config["quantization_config"]
    model.stored.rewrite(config, {name: t for name, t in model.stored.tensors.items() if "g_idx" not in name})
    (model.folder / "model.safetensors").rename(model.folder / "gptq_model-4bit-32g.safetensors")
    (model.folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert_equal(loaded(model.folder), model.floats)


def test_a_header_whose_integer_tensor_is_too_short(tmp_path):
    header = json.dumps({"m.qweight": {"dtype": "I32", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(InputError, match="not a valid safetensors file"):
        read_header(path)


def test_a_git_lfs_pointer_is_called_that(tmp_path):
    (path := tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="git lfs pull"):
        read_header(path)
