import json

import pytest

import tonnage
from tests.support.planning import save_config

ATTENTION, MLP, TABLES = 32 * 4096 * 10240, 32 * 3 * 4096 * 14336, 2 * 32000 * 4096  # parameters
FP8_MLPS = {
    f"model.layers.{i}.mlp.{name}_proj": {"quant_algo": "FP8"} for i in range(32) for name in ("gate", "up", "down")
}


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    ("settings", "attention_bits", "mlp_bits"),
    [
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head"]}, 8, 8),
        ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}, 16, 4.5),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": FP8_MLPS}, 16, 8),
        ({"quant_algo": "W4A16_MXFP4"}, 4.25, 4.25),
        ({"quant_algo": "W4A16_AWQ"}, 4.125, 4.125),
    ],
)
def test_it_is_planned_at_its_stored_size(tmp_path, in_config, settings, attention_bits, mlp_bits):
    folder = save_config(tmp_path, quantization_config=settings | {"quant_method": "modelopt"} if in_config else None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    plan = tonnage.plan(folder, gpu="4090")
    expected_bytes = (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * TABLES
    assert plan["model"]["weight_bytes"] == pytest.approx(expected_bytes, rel=0.002)
    assert (plan["command"] is None) == ("AWQ" in settings["quant_algo"])


def test_floats_with_a_quantized_cache_are_served(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}'
    )
    assert tonnage.plan(save_config(tmp_path), gpu="4090")["command"]
