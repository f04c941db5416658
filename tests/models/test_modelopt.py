import json

import pytest

import tonnage
from tests.support.planning import save_config
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.registry import load_spec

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
    ],
)
def test_it_is_planned_at_its_size_and_refused_without_its_weights(
    tmp_path, in_config, settings, attention_bits, mlp_bits
):
    folder = save_config(tmp_path, quantization_config=settings | {"quant_method": "modelopt"} if in_config else None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    plan = tonnage.plan(folder, gpu="4090")
    expected_bytes = (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * TABLES
    assert plan["model"]["weight_bytes"] == pytest.approx(expected_bytes, rel=0.002) and plan["command"] is None
    with pytest.raises(InputError, match=f"{settings['quant_algo']}.* ModelOpt"):
        load_spec(ModelFiles.open(folder), Options())


def test_floats_with_a_quantized_cache_are_served(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}'
    )
    assert tonnage.plan(save_config(tmp_path), gpu="4090")["command"]
