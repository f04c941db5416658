"""What a config means, in each of its spellings."""

import subprocess
import sys

import pytest
import transformers

from tests.support.tiny_models import CONTEXT, NATIVE_NAMES
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.families.table import FAMILIES
from tonnage.models.registry import load_spec

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
PARAMS = {"dim": 64, "n_layers": 4, "hidden_dim": 96, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": 99}


def as_transformers_4(config):
    old = {"torch_dtype" if key == "dtype" else key: value for key, value in config.items()}
    if "text_config" in old:
        return old | {"text_config": as_transformers_4(old["text_config"])}
    if old["model_type"] == "nemotron_h":  # it has no RoPE
        return old
    rope = old.pop("rope_parameters")
    if "full_attention" in rope:
        old |= {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        old |= {"sliding_window_pattern": old.pop("_sliding_window_pattern")}
        rope = rope["full_attention"]
    if old["model_type"] not in ("ministral", "minimax", "lfm2_moe") and "linear_key_head_dim" not in old:
        old.pop("layer_types", None)
    if old["model_type"] == "qwen3_moe":
        old["num_experts"] = old.pop("num_local_experts")
    old |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type")
    return old | {"rope_scaling": None if kind == "default" else {**rope, "type": kind}}


def windows(spec):
    return [layer.mixer.window for layer in spec.layers]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NATIVE_NAMES if "gemma4" not in name])  # it has only the newer one
def test_both_spellings_give_one_spec(tiny, spec_of, name):
    assert spec_of(as_transformers_4(tiny(name).config)) == spec_of(tiny(name).config)


@pytest.mark.parametrize("name", [*NATIVE_NAMES, "mistral3_consolidated", "chatglm", "nemotron_nas", "minimax_m1"])
def test_parameters_are_those_of_the_reference_with_its_tower(tiny, name):
    model = tiny(name)
    learned = (b for key, b in model.reference.named_buffers() if key.endswith(("_bias", "_scalar")))
    expected = sum(tensor.numel() for tensor in (*model.reference.parameters(), *learned))
    assert load_spec(ModelFiles.open(str(model.folder)), Options()).parameters == expected


@pytest.mark.parametrize(
    ("model_type", "stated"),
    [
        *(
            (each, ())
            for each in (
                "mistral",
                "mixtral",
                "qwen2",
                "qwen3",
                "qwen3_next",
                "qwen3_5_text",
                "smollm3",
                "gemma2",
                "gemma3_text",
                "gemma4_text",
                "gemma4_unified_text",
                "gpt_oss",
                "phi3",
                "glm",
                "glm4",
                "glm4_moe",
                "glm4_moe_lite",
                "minimax",
                "minimax_m2",
                "ministral3",
            )
        ),
        ("llama", ("max_position_embeddings",)),
        ("qwen3_moe", ("num_local_experts",)),
        ("qwen3_5_moe_text", ()),
        ("lfm2", ()),
        ("lfm2_moe", ("layer_types",)),
        ("nemotron_h", ("layers_block_type",)),
        ("deepseek_v2", ("max_position_embeddings", "moe_intermediate_size", "num_experts_per_tok")),
        ("deepseek_v3", ("max_position_embeddings", "moe_intermediate_size")),
    ],
)
def test_omitted_keys_take_the_defaults_of_transformers(spec_of, model_type, stated):
    whole = transformers.AutoConfig.for_model(model_type).to_dict()
    whole["num_experts_per_tok"] = whole.get("num_experts_per_tok") or 6
    if model_type == "lfm2_moe":  # it has no default
        whole["layer_types"] = ["conv", "full_attention"] * 16
    if model_type == "glm4_moe":  # with its default sizes, RoPE would turn an odd number of values
        whole["num_attention_heads"] = 32
    assert spec_of({key: whole[key] for key in ("model_type", *SIZES, *stated) if key in whole}) == spec_of(whole)


def test_no_model_type_is_claimed_by_two_families():
    describers = {(family.model_type, family.describe) for family in FAMILIES.values()}
    assert len(describers) == len(dict(describers))


def test_a_window_that_holds_the_context_is_no_window(tiny, spec_of):
    config = tiny("mistral").config
    assert windows(spec_of(config | {"sliding_window": CONTEXT - 1})) == [CONTEXT - 1] * 2
    assert windows(spec_of(config | {"sliding_window": CONTEXT})) == [None] * 2


def test_disabling_windows_shortens_the_context(tiny, spec_of):
    spec = spec_of(tiny("gemma2").config, disable_sliding_window=True)
    assert (spec.max_context, windows(spec)) == (40, [None] * 2)


def test_linear_scaling_stretches_every_context_but_gemmas(tiny, spec_of):
    scaled = {"rope_scaling": {"type": "linear", "factor": 8}}
    assert spec_of(tiny("llama").config | scaled).max_context == 8 * CONTEXT
    assert spec_of(tiny("gemma3").config | scaled).max_context == CONTEXT


def test_a_null_turns_off_muse_glimmer_s_cap_as_in_vllm(tiny, spec_of):
    config = tiny("muse_glimmer").config
    text = {key: value for key, value in config["text_config"].items() if key != "final_logit_softcapping"}
    assert spec_of(config | {"text_config": text}).logit_cap == 20
    assert spec_of(config | {"text_config": text | {"final_logit_softcapping": None}}).logit_cap is None


def test_an_override_reaches_the_text_model(tiny, spec_of):
    config, change = tiny("mistral3").config, {"rope_theta": 77.0}
    expected = spec_of(config, hf_overrides={"text_config": change})
    assert spec_of(config, hf_overrides=change) == expected != spec_of(config)


def test_with_no_dtype_stated_the_weights_decide_and_then_the_family(tiny, spec_of):
    model = tiny("minimax_m1")
    assert load_spec(ModelFiles.open(str(model.folder)), Options()).dtype == "fp32"
    assert spec_of(model.config).dtype == "bf16"


def test_params_json_repeats_its_windows_and_takes_overrides(spec_of):
    spec = spec_of(PARAMS | {"sliding_window": [None, 64]}, "params.json", hf_overrides={"max_position_embeddings": 99})
    assert (windows(spec), spec.max_context, spec.weight_stem) == ([None, 64] * 2, 99, "consolidated")


def test_describing_a_model_imports_nothing_heavy(tiny):
    program = """if True:
        import sys
        from tonnage.core.files.model_files import ModelFiles
        from tonnage.core.options import Options
        from tonnage.models.registry import load_spec
        load_spec(ModelFiles.open(sys.argv[1]), Options())
        print(sorted({"torch", "transformers", "huggingface_hub"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", program, tiny("deepseek_v3").folder], text=True) == "[]\n"
