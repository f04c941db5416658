"""Each family loads in the quantized forms that it is published in, whose settings and names differ by publisher."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.loading import assert_equal, loaded
from tests.support.model_runs import TOLERANCE, generate, largest_error
from tests.support.quantized_models import FORMATS, compressed, modelopt_tensors, quantize, scheme
from tests.support.tiny_models import build, renamed, to_mistral_format

pytestmark = pytest.mark.slow

# From the names that transformers saves to the published ones, which are ours.
PUBLISHED = {r"\.model\.blocks\.": ".model.layers.", r"^model\.language_model": "language_model.model"}


def text_only(name, folder):
    """The packers would take a tower's tables for matrices."""
    model = build(name, folder)
    tensors = renamed(model.tensors, PUBLISHED | {"^lm_head": "language_model.lm_head"})
    model.rewrite(tensors={key: tensor for key, tensor in tensors.items() if key.startswith("language_model")})
    return model


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("glm4_moe", "w8a8 fp8, per channel"),
        ("glm4_moe", "modelopt nvfp4"),
        ("glm4_moe_lite", "nvfp4"),
        ("minimax_m2", "modelopt nvfp4"),
    ],
)
def test_a_text_model(quantized, name, kind):
    model = quantized(name, kind)
    assert_equal(loaded(model.folder), model.floats)


def test_minimax_m2_names_its_routers_by_their_last_word(plain, tmp_path):
    model = quantize(plain("minimax_m2"), tmp_path / "q", FORMATS["fp8, per block"])
    model.change_settings(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"])
    assert_equal(loaded(model.folder), model.floats)


def test_kimi_keeps_the_settings_of_its_int4_experts_in_the_text_config(tmp_path):
    floats = ["re:.*lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)(_proj)?$"]
    packer = compressed(scheme(num_bits=4, strategy="group", group_size=32), ignore=floats)
    model = quantize(text_only("kimi_k25", tmp_path / "plain"), tmp_path / "q", packer)
    config = model.stored.config
    settings = config.pop("quantization_config") | {"ignore": ["lm_head", *floats[1:3], r"re:.*mlp\.\w+_proj.*"]}
    model.stored.rewrite(config | {"text_config": config["text_config"] | {"quantization_config": settings}})
    matrices = loaded(model.folder)
    assert_equal(matrices, model.floats)
    assert all(".experts." in matrix.parts[0].module for matrix in matrices if matrix.quantized)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("kimi_k25", "modelopt nvfp4"), ("muse_glimmer", "modelopt nvfp4"), ("muse_glimmer", "fp8, per block")],
)
def test_a_text_model_beside_a_tower(tmp_path, name, kind):
    model = quantize(text_only(name, tmp_path / "plain"), tmp_path / "q", FORMATS[kind])
    assert_equal(loaded(model.folder), model.floats)


def test_ministral_3_in_fp8_under_transformers_names(plain, tmp_path):
    model = quantize(plain("ministral3"), tmp_path / "q", FORMATS["fp8, per tensor"])
    names = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
    model.stored.rewrite(tensors=renamed(model.stored.tensors, names))
    model.change_settings(activation_scheme="static", dequantize=False, modules_to_not_convert=["lm_head"])
    assert_equal(loaded(model.folder), model.floats)


def test_ministral_3_in_fp8_in_mistrals_own_format(tmp_path):
    model = build("ministral3", tmp_path)
    with torch.no_grad():
        for name, weight in model.reference.named_parameters():
            if "_proj" in name:
                weight.copy_(modelopt_tensors(weight, "FP8")[1])
    to_mistral_format(model)
    tensors = load_file(tmp_path / "consolidated.safetensors")
    for name in [name for name, tensor in tensors.items() if name.startswith("layers") and tensor.ndim == 2]:
        codes, module = modelopt_tensors(tensors[name], "FP8")[0], name.removesuffix(".weight")
        tensors |= {name: codes["weight"], f"{module}.qscale_weight": codes["weight_scale"]}
        tensors[f"{module}.qscale_act"] = codes["input_scale"]
    tensors["layers.0.attention.k_fake_quantizer.qscale_act"] = torch.tensor(0.5)
    save_file(tensors, tmp_path / "consolidated.safetensors")
    params = json.loads((tmp_path / "params.json").read_text())
    params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert largest_error(model, generate(tmp_path, [51], dtype="fp32").sequences) < TOLERANCE
