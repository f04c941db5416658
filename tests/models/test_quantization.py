"""From quantization settings and --quantization to the format of each module."""

import contextlib
import copy
import json
from dataclasses import replace

import pytest

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.quantization.apply import INT4, INT8
from tonnage.models.registry import load_spec
from tonnage.spec.weights.formats import Affine, Mxfp4, Nvfp4
from tonnage.spec.weights.tensors import Matrix

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 12}
SIZES |= {"vocab_size": 1000, "max_position_embeddings": 512}
LLAMA = {"model_type": "llama", **SIZES}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4, **SIZES}

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
GPTQ_4, AWQ_4 = Affine("int4", 128, "gptq"), Affine("int4", 128, "awq", zero_points=True)
PACKED_4, FP8_TENSOR = Affine("int4", 128, "pack_quantized"), Affine("fp8", None, "unpacked", block_rows=0)
W8A8 = replace(FP8_TENSOR, fp8_activations=True)

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
NVFP4 = Nvfp4("fp4_modelopt")

QUERY, KEY, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.k_proj", "model.layers.1.mlp.down_proj"
LATER = "model.layers.11.mlp.down_proj"


def compressed(format="pack-quantized", ignore=("lm_head",), **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "ignore": [*ignore], "config_groups": {"g": group}}


def formats(spec):
    return {part.module: part.quantized for m in spec.weights if isinstance(m, Matrix) for part in m.parts}


@pytest.fixture
def formats_of(spec_of):
    return lambda settings, base=LLAMA, **options: formats(spec_of(base | {"quantization_config": settings}, **options))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ, GPTQ_4),
        ({"quant_method": "GPTQ", "bits": "8"}, Affine("int8", None, "gptq")),
        (GPTQ | {"sym": False, "desc_act": True}, replace(GPTQ_4, zero_points=True, permuted=True)),
        (GPTQ | {"desc_act": True, "static_groups": True}, GPTQ_4),
        (GPTQ | {"desc_act": True, "group_size": -1}, replace(GPTQ_4, group=None)),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, replace(GPTQ_4, packing="gptq_v2")),
        (GPTQ | {"format": "gptq_v2"}, replace(GPTQ_4, packing="gptq_v2")),
        (AWQ, AWQ_4),
        (FP8, W8A8),
        ({"quant_method": "fp8"}, FP8_TENSOR),
        ({"quant_algo": "FP8"}, W8A8),
        (AUTO_ROUND, GPTQ_4),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False}, AWQ_4),
        (
            AUTO_ROUND | {"quant_method": "intel/auto-round", "backend": "auto_round"},
            replace(GPTQ_4, packing="gptq_v2"),
        ),
        (MODELOPT, NVFP4),
        ({"quant_algo": "fp8_pb_wo"}, replace(FP8_TENSOR, group=128, block_rows=128)),
        (compressed("mixed-precision", type="float", group_size=32), Mxfp4("fp4_packed")),
        (FP8 | {"weight_block_size": [64, 128]}, replace(W8A8, group=128, block_rows=64)),
        (compressed(actorder="weight"), PACKED_4),
        (compressed(actorder=True), replace(PACKED_4, permuted=True)),
        (compressed(group_size=-1, symmetric=False), replace(PACKED_4, group=None, zero_points=True)),
        (compressed("int-quantized"), Affine("int8", 128, "unpacked")),
        (compressed("naive-quantized", type="float", num_bits=8, group_size=None), FP8_TENSOR),
        (
            compressed("float-quantized", type="float", num_bits=8, strategy="block", block_structure="64x32"),
            replace(FP8_TENSOR, group=32, block_rows=64),
        ),
    ],
)
def test_layers_are_quantized_and_the_ends_are_not(formats_of, settings, expected):
    found = formats_of(settings)
    assert (found.pop("model.embed_tokens"), found.pop("lm_head")) == (None, None)
    assert set(found.values()) == {expected}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ | {"lm_head": True}, {"lm_head": GPTQ_4, "model.embed_tokens": None}),
        (
            GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.down"]], "lm_head": True},
            {QUERY: GPTQ_4, KEY: None, DOWN: None, "lm_head": GPTQ_4},
        ),
        (
            GPTQ | {"dynamic": {r"+:.*\.1\.": {"bits": 8}, ".*": {"group_size": 32}, "-:.*k_proj": {}}},
            {QUERY: replace(GPTQ_4, number="int8"), KEY: None, LATER: replace(GPTQ_4, group=32), "lm_head": None},
        ),
        (AWQ | {"modules_to_not_convert": ["attn.k", "layers.1.mlp"]}, {QUERY: AWQ_4, KEY: None, DOWN: None}),
        (FP8 | {"ignored_layers": [KEY, "q_proj"]}, {QUERY: None, KEY: None, DOWN: W8A8}),
        (FP8 | {"modules_to_not_convert": ["model.layers.1"]}, {DOWN: None, LATER: W8A8}),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.mlp", "*("]}, {LATER: None, KEY: W8A8}),
        (compressed(ignore=[KEY, "re:.*1.mlp", "re:q_proj"]), {KEY: None, LATER: None, QUERY: PACKED_4}),
        (MODELOPT | {"ignore": ["model.layers.1.*"]}, {DOWN: None, LATER: NVFP4, "lm_head": NVFP4}),
        (MODELOPT | {"ignore": ["model.layers.1.mlp", KEY]}, {DOWN: None, KEY: None, QUERY: NVFP4, LATER: NVFP4}),
        (
            AUTO_ROUND | {"block_name_to_quantize": "model.layers.0, model.layers.1"},
            {DOWN: GPTQ_4, LATER: None, "lm_head": None},
        ),
        (
            AUTO_ROUND | {"extra_config": {r"\.1\.self": {"bits": 16}, KEY: {"sym": False}, "lm_head": {"bits": 8}}},
            {QUERY: None, KEY: replace(GPTQ_4, zero_points=True), "lm_head": replace(GPTQ_4, number="int8")},
        ),
        (compressed(ignore=[]), {"lm_head": PACKED_4, "model.embed_tokens": None}),
    ],
)
def test_modules_are_picked_by_name(formats_of, settings, expected):
    found = formats_of(settings)
    assert {module: found[module] for module in expected} == expected


@pytest.mark.parametrize("settings", [compressed(), MODELOPT])
@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "model."])
def test_a_wrapped_models_modules_go_by_any_of_their_names(formats_of, settings, prefix):
    vision = {"hidden_size": 32, "num_hidden_layers": 1}
    wrapper = {"model_type": "mistral3", "text_config": SIZES | {"num_key_value_heads": 4}, "vision_config": vision}
    found = formats_of(settings | {"ignore": ["lm_head", f"{prefix}layers.1.self_attn.k_proj"]}, wrapper)
    plain = {module.removeprefix("language_model.") for module, quantized in found.items() if quantized is None}
    assert plain == {"model.embed_tokens", "lm_head", KEY}


@pytest.mark.parametrize(
    ("config", "filename", "beside", "expected"),
    [
        ({"compression_config": compressed()}, None, None, PACKED_4),
        ({"text_config": {"quantization_config": AWQ}}, None, None, AWQ_4),
        ({}, "quantize_config.json", {"bits": 4, "group_size": 128}, GPTQ_4),
        ({}, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, replace(AWQ_4, group=64)),
        ({}, "quantize_config.json", AWQ, AWQ_4),
        (
            {"quantization_config": {"quant_method": "modelopt"}},
            "hf_quant_config.json",
            {"quantization": MODELOPT},
            NVFP4,
        ),
        ({"quantization_config": GPTQ}, "quantize_config.json", {"bits": 8}, GPTQ_4),
        ({"quantization_config": {"bits": 4}}, "quantize_config.json", {"bits": 8, "group_size": 128}, GPTQ_4),
        ({"quantization_config": compressed() | {"config_groups": {}, "kv_cache_scheme": {}}}, None, None, None),
    ],
)
def test_where_settings_are_found(tmp_path, config, filename, beside, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
    if filename:
        (tmp_path / filename).write_text(json.dumps(beside, indent=1), encoding="utf-16", newline="\r\n")
    assert formats(load_spec(ModelFiles.open(str(tmp_path)), Options()))[QUERY] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; Tonnage supports gptq, awq"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'; of ModelOpt's algorithms"),
        (MODELOPT | {"group_size": 32}, "group_size is 32; Tonnage supports NVFP4 with 16"),
        (MODELOPT | {"quant_algo": "MIXED_PRECISION"}, "quantized_layers is None"),
        (MODELOPT | {"ignore": ["*.experts.3.*"]}, r"gives .*experts\.3\.w1 another format than"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND | {"extra_config": {KEY: {"bits": 2}}}, "k_proj: bits is 2"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"bits": 4}, "lacks quant_method"),
        (GPTQ | {"bits": 3}, "bits is 3; Tonnage supports 4 and 8 bits"),
        (GPTQ | {"group_size": 16}, "group_size is 16; Tonnage supports multiples of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits is 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, r"'\(' is not a valid regular expression"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'; Tonnage supports gemm"),
        (AWQ | {"bits": 8}, "bits is 8; Tonnage supports AWQ with 4 bits"),
        (AWQ | {"modules_to_not_convert": [1]}, "should be a list of module names"),
        *((FP8 | {"ignored_layers": [end]}, "3.w2 another format") for end in ("moe.experts.3.w2", "3.w2", ".*3.w2")),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128, 16]}, r"weight_block_size\[1\] is 16"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size is 128; nvfp4-pack-quantized has 16"),
        (compressed("marlin-24"), "format is 'marlin-24'"),
        (compressed(type="float"), "type is 'float'"),
        (compressed(num_bits=2), "num_bits is 2"),
        (compressed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config: format is 'sparse"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(ignore=["re:.*experts.3.w2"]), r"gives .*layers\.0\..*experts\.3\.w2 another format than"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(formats_of, settings, message):
    with pytest.raises(InputError, match=message):
        formats_of(settings, MIXTRAL)


def test_mxfp4_is_for_the_experts(formats_of):
    found = formats_of({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.1"]}, MIXTRAL)
    for module, quantized in found.items():
        assert quantized == (Mxfp4("fp4_packed") if "experts" in module and ".1." not in module else None)


def test_rows_that_end_inside_a_word_are_refused(formats_of):
    with pytest.raises(InputError, match="down_proj, whose rows of 500 values"):
        formats_of(GPTQ, LLAMA | {"intermediate_size": 500})


def test_no_value_anywhere_gives_a_traceback(formats_of):
    def corruptions(node, junk):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            for value in (junk, *corruptions(node[key], junk)):
                (changed := copy.copy(node))[key] = value
                yield changed

    full = [
        GPTQ | {"dynamic": {".*": {"bits": 8}}, "modules_in_block_to_quantize": [["q_proj"]], "format": "gptq"},
        AWQ | {"modules_to_not_convert": ["gate"], "backend": "autoawq", "zero_point": True},
        AUTO_ROUND | {"extra_config": {".*": {"bits": 8}}, "block_name_to_quantize": ["model"], "backend": "auto"},
        MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}},
        compressed("mixed-precision", type="float", group_size=16, actorder=False),
        FP8 | {"weight_block_size": [128, 128], "ignored_layers": ["lm_head"], "fmt": "e4m3"},
        compressed(strategy="block", block_structure=[1, 32], actorder="group", type="int") | {"sparsity_config": {}},
    ]
    for junk in (None, 0, 1e300, "x", "(?i)x", [[]], {"": 1}):
        for settings in (corrupt for sound in full for corrupt in corruptions(sound, junk)):
            with contextlib.suppress(InputError):
                assert formats_of(settings, LLAMA | {"num_hidden_layers": 1})


@pytest.mark.parametrize(("asked", "expected"), [("int8", INT8), ("fp8", INT8), ("int4", INT4)])
def test_quantizing_while_loading_spares_the_embedding_and_the_routers(formats_of, asked, expected):
    found = formats_of(None, MIXTRAL, quantization=asked)
    assert (found.pop("model.embed_tokens"), found.pop("lm_head")) == (None, INT8)
    assert all(quantized == (None if module.endswith("gate") else expected) for module, quantized in found.items())


def test_activations_are_rounded_to_bytes_only_if_the_user_asks(formats_of):
    plain, rounded = formats_of(GPTQ), formats_of(GPTQ, int8_activations=True)
    assert not any(quantized.int8_activations for quantized in plain.values() if quantized)
    assert rounded == {name: each and replace(each, int8_activations=True) for name, each in plain.items()}
    with pytest.raises(InputError, match="--activation-dtype int8 is for 4-bit integer weights"):
        formats_of(FP8, int8_activations=True)


def test_a_tied_embedding_is_quantized_as_the_head(spec_of):
    spec = spec_of(LLAMA | {"tie_word_embeddings": True}, quantization="int4")
    assert spec.tied and spec.embedding.quantized == INT8


def test_experts_int8_touches_only_experts(formats_of):
    found = formats_of(None, MIXTRAL, quantization="experts_int8")
    assert all(quantized == (INT8 if "experts" in module else None) for module, quantized in found.items())


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        (GPTQ, "gptq_marlin"),
        (AWQ, "AWQ"),
        (FP8, "fp8"),
        (MODELOPT, "modelopt_fp4"),
        (compressed(), "compressed-tensors"),
    ],
)
def test_naming_the_checkpoints_own_format_changes_nothing(formats_of, settings, asked):
    assert formats_of(settings, quantization=asked) == formats_of(settings)


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        (GPTQ, "int4", "already quantized as gptq and cannot be quantized again"),
        (AWQ, "fp8", "already quantized as awq and cannot be quantized again"),
        (AWQ, "gptq", "'gptq', but .* is already quantized as awq"),
        (None, "awq", "'awq', but the checkpoint is not quantized"),
        (None, "experts_int8", "LlamaForCausalLM has no experts"),
    ],
)
def test_a_flag_that_does_not_suit_the_checkpoint(formats_of, settings, asked, message):
    with pytest.raises(InputError, match=message):
        formats_of(settings, quantization=asked)
