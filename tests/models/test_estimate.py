import json

import pytest
import torch
import transformers

import tonnage
from tests.support.planning import save_config
from tonnage.cli.main import main

SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 1024}
SIZES |= {"max_position_embeddings": 8192, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 1024}
FAMILIES = {
    "qwen2_moe": GROUPED | {"num_experts": 8, "moe_intermediate_size": 256},
    "olmo2": GROUPED,
    "starcoder2": GROUPED,
    "gpt_neox": {"intermediate_size": 2048},
}


def build(model_type, folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **SIZES, **FAMILIES[model_type])
        )
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", FAMILIES)
def test_parameters_come_out_near_those_of_transformers(model_type, tmp_path):
    parameters = build(model_type, tmp_path).num_parameters()
    plan = tonnage.plan(str(tmp_path), gpu="4090")
    assert plan["model"]["parameters"] == pytest.approx(parameters, rel=0.01)
    assert "cannot run" in plan["notes"][0] and "assumes" in plan["notes"][1] and plan["command"] is None


def test_an_unknown_hybrid_is_sized_as_the_known_one_is(tmp_path):
    def sizes(architecture):
        settings = {"full_attention_interval": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        settings |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 128}
        model = tonnage.plan(save_config(tmp_path, architecture, **settings), gpu="h100")["model"]
        return model["parameters"], model["kv_bytes"]

    assert sizes("NovelForCausalLM") == pytest.approx(sizes("Qwen3_5ForCausalLM"), rel=0.01)


def test_headers_correct_what_the_config_leaves_unsaid(tmp_path):
    model = build("starcoder2", tmp_path).to_empty(device="cpu")
    model.tie_weights()
    model.save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | {"hidden_act": "silu", "tie_word_embeddings": False}))
    plan = tonnage.plan(str(tmp_path), gpu="4090")
    assert plan["model"]["parameters"] == pytest.approx(model.num_parameters(), rel=0.002)


def test_only_layers_that_the_config_names_slide(tmp_path):
    def kv_bytes(**changes):
        folder = save_config(tmp_path, "NovelForCausalLM", sliding_window=128, **changes)
        return tonnage.plan(folder, gpu="h100")["model"]["kv_bytes"]

    assert kv_bytes() == 2**32 and 2**31 < kv_bytes(layer_types=["sliding_attention", "full_attention"] * 16) < 2.4e9


def test_a_format_that_tonnage_does_not_read_is_sized_by_its_bits(tmp_path):
    folder = save_config(tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    plan = tonnage.plan(folder, gpu="4090")
    assert plan["model"]["weight_bytes"] == pytest.approx(6.98e9 * 4.25 / 8 + 4 * 32000 * 4096, rel=0.005)
    assert plan["command"] is None and "4.25 bits" in plan["notes"][1]


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("JambaForCausalLM", {"mamba_d_state": 16}, "mamba_d_state"),
        ("NovelForMaskedLM", {}, "does not generate text"),
        ("NovelForCausalLM", {"hidden_size": None}, "lacks hidden_size"),
    ],
)
def test_an_unusual_config_is_refused(tmp_path, architecture, changes, message):
    with pytest.raises(tonnage.InputError, match=message):
        tonnage.plan(save_config(tmp_path, architecture, **changes), gpu="4090")


def test_serve_refuses_what_plan_only_describes(tmp_path, capsys):
    assert main(["serve", save_config(tmp_path, "NovelForCausalLM")]) == 2
    assert "Tonnage supports" in capsys.readouterr().err
