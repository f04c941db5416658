"""Qwen3-Next and Qwen3.5, beyond the tests that every family takes: their two layouts of rows, names and settings."""

import pytest

from tests.models.test_lora import assert_each_is_its_merged_model
from tests.support.model_runs import TOLERANCE, assert_same_scores, generate, largest_error, layout
from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import build, renamed
from tonnage.core.errors import InputError
from tonnage.core.sizes import MIB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("thread_ranks")]

LAYOUTS = ("qwen3_next", "qwen3_5")
LENGTHS = (1, 51)


def error_of(model, **options):
    return largest_error(model, generate(model.folder, LENGTHS, **options).sequences)


@pytest.mark.parametrize("name", LAYOUTS)
def test_ranks_share_a_key_head_while_their_weights_stream(tmp_path, name):
    model = build(name, tmp_path, **{"moe_intermediate_size": 128} if name == "qwen3_next" else {})
    assert error_of(model, **layout(4, 3), offload_weight_bytes=100 * MIB) < TOLERANCE


@pytest.mark.parametrize(("name", "ranks"), [("qwen3_next", 1), ("qwen3_5", 2)])
def test_adapters_reach_the_delta_net_and_the_gates(tiny, tmp_path, name, ranks):
    assert_each_is_its_merged_model(tiny(name), tmp_path, prompt=list(range(20)), **layout(ranks, 1))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3_next", "awq"),
        ("qwen3_next", "auto-round"),
        ("qwen3_5", "fp8, per block"),
        ("qwen3_5", "modelopt mixed"),
    ],
)
def test_a_quantized_checkpoint_is_cut_by_head(tmp_path, name, kind):
    model = build(name, tmp_path / "floats", intermediate_size=128, tie_word_embeddings=False)
    quantized = quantize(model, tmp_path / "quantized", FORMATS[kind])
    run = generate(quantized.folder, LENGTHS, backend="reference", **layout(2, 1))
    assert largest_error(quantized.dequantized, run.sequences) < TOLERANCE


def test_quantizing_while_loading_leaves_the_gates_as_floats(tiny, spec_of):
    model = tiny("qwen3_next")
    floats = [matrix for matrix in spec_of(model.config, quantization="int4").matrices if not matrix.quantized]
    names = {matrix.parts[0].module.rpartition(".")[2] for matrix in floats}
    assert names == {"embed_tokens", "in_proj_ba", "gate", "shared_expert_gate"}
    runs = (generate(model.folder, [9], quantization="int8", backend=backend) for backend in ("cpu", "reference"))
    assert_same_scores(*runs, tolerance=0.02)


def test_other_sizes_and_biases(tmp_path):
    sizes = {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_conv_kernel_dim": 3}
    sizes |= {"linear_key_head_dim": 10, "linear_value_head_dim": 7}
    assert error_of(build("qwen3_next", tmp_path, attention_bias=True, norm_topk_prob=False, **sizes)) < TOLERANCE


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
def test_the_text_model_loads_under_each_prefix_without_its_tower_and_draft_layer(tmp_path, prefix):
    model = build("qwen3_5", tmp_path)
    tensors = renamed(model.tensors, {r"^model\.(language_model\.)?": prefix})
    unread = dict.fromkeys(("mtp.fc.weight", "model.visual.pos_embed.weight"), tensors[f"{prefix}norm.weight"])
    model.rewrite(tensors=tensors | unread)
    assert error_of(model) < TOLERANCE


def test_the_gates_settings_are_honoured(tiny, spec_of):
    model = tiny("qwen3_5")
    assert error_of(model, hf_overrides={"output_gate_type": "sigmoid"}) > 10 * TOLERANCE
    with pytest.raises(InputError, match=r"q_proj.weight has shape \[256, 96\], not \[128, 96\]"):
        error_of(model, hf_overrides={"attn_output_gate": False})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_gate_type": "tanh"}, "output_gate_type is 'tanh'"),
        ({"layer_scale": True}, "layer_scale is True"),
        ({"linear_num_key_heads": 3}, "should divide the 4 value heads"),
        ({"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}, "sliding_attention"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tiny, spec_of, changes, message):
    with pytest.raises(InputError, match=message):
        spec_of(tiny("qwen3_5").config | changes)
