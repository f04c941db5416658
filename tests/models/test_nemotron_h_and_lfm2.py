"""Nemotron 3 and LFM2, beyond the tests that every family takes: their stored scalars, names, formats and settings."""

import math
import re

import pytest
import torch

from tests.models.test_lora import adapted, scores
from tests.support.adapters import save_adapter, save_merged
from tests.support.model_runs import TOLERANCE, assert_same_scores, generate, largest_error, layout
from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import TinyModel, build
from tonnage.core.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("thread_ranks")]

LENGTHS = (1, 51)


def error_of(model, **options):
    return largest_error(model, generate(model.folder, LENGTHS, **options).sequences)


def copy_of(model, folder, config=None, tensors=None):
    copy = TinyModel(folder, model.reference)
    copy.rewrite(config or model.config, tensors or model.tensors)
    return copy


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("nemotron_h", "A_log dt_bias mixer.D conv1d.bias in_proj.bias correction_bias fc2_latent_proj.bias"),
        ("lfm2_moe", "conv.conv.bias in_proj.bias out_proj.bias expert_bias"),
    ],
)
def test_the_comparison_notices_each_stored_vector(tiny, tmp_path, name, endings):
    model = tiny(name)
    for ending in endings.split():
        zeroed = {key: torch.zeros_like(tensor) for key, tensor in model.tensors.items() if key.endswith(ending)}
        assert error_of(copy_of(model, tmp_path, tensors=model.tensors | zeroed)) > 10 * TOLERANCE, ending


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("nemotron_h", {"time_step_limit": [0.0, 1.2]}),
        ("nemotron_h", {"time_step_limit": [0.3, math.inf]}),
        ("nemotron_h", {"routed_scaling_factor": 1}),
        ("nemotron_h", {"topk_group": 2}),
        ("nemotron_h", {"layer_norm_epsilon": 1e-5}),
        ("lfm2_moe", {"routed_scaling_factor": 1}),
        ("lfm2_moe", {"norm_topk_prob": False}),
    ],
)
def test_the_comparison_notices_one_wrong_setting(tiny, name, overrides):
    assert error_of(tiny(name), hf_overrides=overrides) > 10 * TOLERANCE


def test_nemotron_with_odd_sizes_and_no_latent_or_bias(tmp_path):
    sizes = {"mamba_num_heads": 9, "n_groups": 3, "mamba_head_dim": 7, "ssm_state_size": 10, "conv_kernel": 3}
    plain = {"moe_latent_size": None, "use_bias": False, "use_conv_bias": False, "mlp_bias": False}
    model = build("nemotron_h", tmp_path, **sizes, **plain, time_step_limit=[0.0, math.inf], norm_topk_prob=False)
    assert error_of(model) < TOLERANCE


def test_nemotron_loads_with_fused_experts_under_the_names_of_transformers(tiny, tmp_path):
    model = tiny("nemotron_h")
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in model.tensors  # the published names
    tensors = model.reference.state_dict() | {"mtp.layers.0.eh_proj.weight": torch.ones(2, 2)}
    assert "model.layers.1.mixer.experts.up_proj" in tensors
    assert error_of(copy_of(model, tmp_path, tensors=tensors)) < TOLERANCE


def test_each_spelling_of_nemotrons_layers_gives_one_spec(tiny, spec_of):
    config = tiny("nemotron_h").config
    older = {"layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba"]}
    oldest = {"layers_block_type": None, "hybrid_override_pattern": "ME*-M", "n_groups": 1, "mamba_n_groups": 2}
    assert spec_of(config) == spec_of(config | older) == spec_of(config | oldest)


@pytest.mark.parametrize(
    "widths",
    [
        {"block_ffn_dim_multiplier": 1.3, "block_multiple_of": 24},
        {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
    ],
)
def test_dense_lfm2_in_its_first_spelling(tmp_path, widths):
    model = build("lfm2_moe", tmp_path, model_type="lfm2", conv_bias=False, **widths)
    config = model.config
    first = {"block_ff_dim": config["intermediate_size"], "intermediate_size": 7, "layer_types": None}
    model.rewrite(config | first | {"full_attn_idxs": [1], "tie_embedding": config.pop("tie_word_embeddings")})
    assert error_of(model) < TOLERANCE


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2_moe"])
def test_an_adapter_on_two_ranks_gives_its_merged_model(tiny, tmp_path, name):
    folder, prompt = tiny(name).folder, list(range(20))
    deltas = save_adapter(folder, tmp_path / "adapter", targets=r"(?<!experts\.\d)\.(\w+_proj|w[123])")
    expected = scores(save_merged(folder, tmp_path / "merged", deltas), prompt)
    assert_same_scores(adapted(folder, tmp_path / "adapter", prompt, **layout(2, 1)), expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("nemotron_h", "modelopt mixed"), ("nemotron_h", "modelopt nvfp4"), ("lfm2_moe", "fp8, per block")],
)
def test_a_quantized_checkpoint_is_cut_between_ranks(tmp_path, name, kind):
    model = build(name, tmp_path / "floats", hidden_size=128, intermediate_size=128, moe_intermediate_size=128)
    quantized = quantize(model, tmp_path / "quantized", FORMATS[kind])
    run = generate(quantized.folder, LENGTHS, backend="reference", **layout(2, 1))
    assert largest_error(quantized.dequantized, run.sequences) < TOLERANCE


@pytest.mark.parametrize("name", ["nemotron_h", "lfm2_moe"])
def test_it_is_quantized_while_it_loads(tiny, name):
    runs = (generate(tiny(name).folder, [9], quantization="int8", backend=backend) for backend in ("cpu", "reference"))
    assert_same_scores(*runs, tolerance=0.02)


def test_more_ranks_than_mamba_groups_are_refused_with_a_layout_that_works(tiny):
    with pytest.raises(InputError, match=r"2 groups of Mamba heads do not divide by 4.*--pipeline-parallel-size"):
        generate(tiny("nemotron_h").folder, **layout(4, 1))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("nemotron_h", "n_groups", 3),
        ("nemotron_h", "time_step_limit", [2, 1]),
        ("nemotron_h", "sliding_window", 40),
        ("nemotron_h", "n_shared_experts", 2),
        ("nemotron_h", "mlp_hidden_act", "relu"),
        ("nemotron_h", "layers_block_type", ["mamba", "conv"]),
        ("lfm2_moe", "use_pos_enc", False),
        ("lfm2_moe", "layer_types", ["conv", "sliding_attention", "conv"]),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tiny, spec_of, name, key, value):
    with pytest.raises(InputError, match=re.escape(key)):
        spec_of(tiny(name).config | {key: value})
