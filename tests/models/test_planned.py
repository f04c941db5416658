"""The families that `plan` sizes, and that `serve` does not run."""

import json

import pytest
import torch
import transformers

import tonnage
from tonnage.cli.main import main
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.estimate import describe_for_planning

LAYERS, CONTEXT, CHUNK = 8, 2**20, 512
SIZES = {"hidden_size": 512, "num_hidden_layers": LAYERS, "num_attention_heads": 8, "vocab_size": 1024}
SIZES |= {"max_position_embeddings": CONTEXT, "num_experts_per_tok": 2, "dtype": "bfloat16"}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 128, "intermediate_size": 640}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": 192, "num_key_value_heads": 8, "qk_nope_head_dim": 96, "v_head_dim": 64}
INDEXER = {"index_n_heads": 4, "index_head_dim": 96}
DELTA = {"linear_num_heads": 4, "linear_head_dim": 32}
DELTA_STATE_BYTES = 4 * 4 * (32 * 32 + 3 * 3 * 32)
SHARING = ["full", "shared", "shared", "full"] * 2
V4 = {"head_dim": 128, "q_lora_rank": 192, "o_groups": 2, "o_lora_rank": 96, "compress_ratios": [0, 4, 128, 4] * 2}
V4 |= INDEXER | {"n_routed_experts": 8, "moe_intermediate_size": 128}
QWEN = {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 64, "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64, "hc_lowrank": 32}
QWEN |= {"ple_layer_ids": [2], "ple_embed_dim": 256, "ngram_vocab_size_base": 100_000, "indexer_budget": 64}
QWEN |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_compress_ratio": 4}
# Each family's settings, the values that a token caches in all its layers, and its bytes of state or of windows.
FAMILIES = {
    "deepseek_v32": (EXPERTS | LATENT | INDEXER, 8 * (128 + 64 + 96), 0),
    "glm_moe_dsa": (EXPERTS | LATENT | INDEXER | {"indexer_types": SHARING}, 8 * (128 + 64) + 4 * 96, 0),
    "deepseek_v4": (V4, 4 * (128 + 96) / 4 + 2 * 128 / 128, 8 * (128 + CHUNK) * 128 * 2),
    "glm5_next_text": (EXPERTS | LATENT | INDEXER | DELTA, 2 * (128 + 96 / 16), 6 * DELTA_STATE_BYTES),
    "kimi_linear": (
        EXPERTS | LATENT | DELTA | {"num_local_experts": 8, "layer_types": ["linear_attention", "full_attention"] * 4},
        4 * (128 + 64),
        4 * DELTA_STATE_BYTES,
    ),
    "llama4_text": (
        {"num_key_value_heads": 2, "num_local_experts": 4, "intermediate_size": 256, "intermediate_size_mlp": 640}
        | {"interleave_moe_layer_step": 2, "attention_chunk_size": 65536},
        2 * 2 * 2 * 128,
        6 * (65536 + CHUNK) * 2 * 2 * 128 * 2,
    ),
    "mimo_v2_flash": (EXPERTS | {"num_key_value_heads": 2}, 2 * 2 * (192 + 128), 6 * (128 + CHUNK) * 4 * 320 * 2),
    "minimax_m3_vl_text": (
        {"num_local_experts": 8, "intermediate_size": 128, "dense_intermediate_size": 640}
        | {"shared_intermediate_size": 256, "layer_types": ["full_attention", "minimax_m3_sparse"] * 4},
        8 * 2 * 4 * 128 + 4 * 128,
        0,
    ),
    "qwen4_exp_text": (QWEN, 2 * (2 * 2 * 64 + 64 / 4), 6 * 4 * (4 * 64 * 64 + 3 * 512)),
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def save(folder, model_type, **changes):
    """As transformers writes it."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **FAMILIES[model_type][0])
    (folder / "config.json").write_text(json.dumps(config.to_dict() | changes))
    return config


def plan(folder, **flags):
    return tonnage.plan(str(folder), gpu="H200", max_num_batched_tokens=CHUNK, **flags)


def formats(folder, word):
    spec = describe_for_planning(ModelFiles.open(str(folder)), Options()).spec
    return {m.quantized and m.quantized.number for m in spec.matrices if word in m.parts[0].module}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_parameters_are_those_of_transformers_and_the_cache_is_the_architecture_s(model_type, tmp_path):
    config, (_, token_values, fixed_bytes) = save(tmp_path, model_type), FAMILIES[model_type]
    with torch.device("meta"):
        decoder = getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)
    answer = plan(tmp_path)
    assert answer["model"]["parameters"] == pytest.approx(decoder.num_parameters() + 1024 * 512, rel=0.001)
    assert 0.999 < answer["model"]["kv_bytes"] / (2 * token_values * CONTEXT + fixed_bytes) < 1.06  # pages have waste
    assert answer["exact"], answer["notes"]
    assert "cannot run" in answer["obstacles"][0] and answer["command"] is None
    assert plan(tmp_path, gpu_count=4, tensor_parallel_size=2, pipeline_parallel_size=2)["fits"]


def test_later_layers_of_deepseek_v41_read_the_cache_of_an_earlier_one(tmp_path):
    text = SIZES | V4 | {"compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1], "kv_source_layer_ids": [1, 4]}
    text |= {"index_source_layer_ids": [1, 4, 6], "engram_layer_ids": [1], "engram_max_ngram_size": 3}
    text |= {"engram_n_heads": 2, "engram_head_dim": 64}
    sizes = []
    for rows in (4000, 8000):
        values = {"architectures": ["DeepseekV41ForCausalLM"], "text_config": text | {"engram_num_embeddings": [rows]}}
        (tmp_path / "config.json").write_text(json.dumps(values))
        sizes.append(plan(tmp_path)["model"])
    assert sizes[0]["kv_bytes"] == pytest.approx(2 * (128 + 96) * (1 / 2 + 1) * CONTEXT, rel=0.06)
    assert sizes[1]["parameters"] - sizes[0]["parameters"] == 4000 * 64
    with pytest.raises(tonnage.InputError, match=r"engram_num_embeddings.*each of the 2"):
        plan(tmp_path, hf_overrides={"engram_layer_ids": [1, 4]})


@pytest.mark.parametrize(
    ("model_type", "changes", "word", "number"),
    [
        ("deepseek_v4", {"expert_dtype": "fp4", "quantization_config": FP8}, ".experts.", "mxfp4"),
        ("deepseek_v4", {"expert_dtype": "fp4", "quantization_config": FP8}, "shared_experts", "fp8"),
        ("deepseek_v4", {"expert_dtype": "fp8", "quantization_config": FP8}, ".experts.", "fp8"),
        ("mimo_v2_flash", {"quantization_config": FP8 | {"store_dtype": "mxfp4"}}, ".experts.", "mxfp4"),
        ("qwen4_exp_text", {"quantization_config": FP8}, "ngram_embedding", "fp8"),
        ("qwen4_exp_text", {"ple_embedding_dtype": "nvfp4"}, "ngram_embedding", "nvfp4"),
    ],
)
def test_a_family_s_own_keys_give_formats(tmp_path, model_type, changes, word, number):
    save(tmp_path, model_type, **changes)
    assert formats(tmp_path, word) == {number} and plan(tmp_path)["exact"]


def nvfp4_for(target):
    group = {"targets": [target], "weights": {"type": "float", "num_bits": 4, "group_size": 16}}
    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"a": group}}
    return {"quantization_config": settings}


@pytest.mark.parametrize("target", ["re:.*ffn.*_proj$", "re:.*mlp.*_proj$"])
def test_settings_may_use_deepseek_s_names_or_those_of_transformers(tmp_path, target):
    save(tmp_path, "deepseek_v4", **nvfp4_for(target))
    assert formats(tmp_path, ".experts.") == {"nvfp4"}


@pytest.mark.parametrize(
    ("changes", "admitted"),
    [
        ({"quantization_config": FP8}, "no expert_dtype"),
        (nvfp4_for("re:.*novel_name"), "its experts are floats"),
        ({"novel_cache_dim": 64}, "take no memory: novel_cache_dim"),
        ({"architectures": ["NovelForCausalLM"], "layer_types": None}, "compress_rates"),
    ],
)
def test_what_cannot_be_known_is_said_in_the_first_lines(tmp_path, capsys, changes, admitted):
    save(tmp_path, "deepseek_v4", **changes)
    assert main(["plan", str(tmp_path), "--gpu", "H200"]) == 0
    opening = " ".join(capsys.readouterr().out.split("\n\n")[0].split())
    assert "memory is not known" in opening and admitted in opening and not plan(tmp_path)["exact"]


def test_serve_refuses_and_points_to_plan(tmp_path, capsys):
    save(tmp_path, "glm_moe_dsa")
    assert main(["serve", str(tmp_path)]) == 2 and "`tonnage plan` shows" in capsys.readouterr().err


def test_a_list_that_is_too_short_is_refused_by_name(tmp_path):
    save(tmp_path, "glm_moe_dsa", indexer_types=["full"])
    with pytest.raises(tonnage.InputError, match=r"indexer_types.*each of the 8 layers"):
        plan(tmp_path)


def test_heads_of_no_size_are_refused_where_they_count(tmp_path):
    save(tmp_path, "glm5_next_text", head_dim=0)
    assert plan(tmp_path)["exact"]
    save(tmp_path, "llama4_text", head_dim=0)
    with pytest.raises(tonnage.InputError, match="head_dim is 0"):
        plan(tmp_path)


def test_a_key_may_have_any_name(tmp_path):
    save(tmp_path, "minimax_m3_vl_text", self=1, sparse_attention_config={"self": 1})
    assert plan(tmp_path)["fits"]
