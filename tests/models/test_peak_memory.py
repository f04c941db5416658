"""Each kind of layer stays within the plan, at sizes where a buffer that the plan forgot would show."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tonnage.core.sizes import MIB

pytestmark = pytest.mark.slow

# The kernels' code, the recorded steps and the heap that makes dummy weights, which the plan counts in `runtime`.
UNLISTED_BYTES = 9 * MIB

PROGRAM = """if True:
    import json, sys
    import numpy.random  # the dummy weights need it
    from contextlib import closing
    from tests.support.model_runs import EngineCore, prepare, run_batch
    from tonnage.core.process import resident_bytes

    files, spec, plan, options = prepare(sys.argv[1], **json.loads(sys.argv[2]))
    before = resident_bytes().now
    with closing(EngineCore(files, spec, plan, options)) as core:
        run_batch(core, spec.vocab_size, [plan.max_model_len - 8])
    peak = resident_bytes().peak
    listed = sum(size for item, size in plan.devices[0].items.items() if item != "runtime")
    print(json.dumps([peak - before, listed, peak, plan.host.peak_bytes]))
"""
OPTIONS = {"dummy_weights": True, "dtype": "bf16", "max_num_batched_tokens": 1024, "max_num_seqs": 1}
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 32, "num_key_value_heads": 32}
SIZES |= {"num_hidden_layers": 2, "head_dim": 64, "vocab_size": 4096, "max_position_embeddings": 1152}
LATENT = {"kv_lora_rank": 256, "q_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_key_value_heads": 8}
MAMBA = {"mamba_num_heads": 64, "moe_latent_size": 256, "moe_intermediate_size": 512}
MAMBA |= {"moe_shared_expert_intermediate_size": 512}
CUT = [
    {"attention": {"n_heads_in_group": 1}, "ffn": {"replace_with_linear": True}},
    {"attention": {"no_op": True}, "ffn": {"ffn_mult": 12}},
]
GEMMA4 = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
GEMMA4 |= {"global_head_dim": 64, "hidden_size_per_layer_input": 1024, "vocab_size_per_layer_input": 4096}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
KINDS = {
    "full": {"model_type": "llama", "intermediate_size": 4096},
    "sliding, with output norms": {"model_type": "gemma3_text", "sliding_window": 128, "sliding_window_pattern": 2},
    "experts": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 4},
    "latent": {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "moe_intermediate_size": 64, **LATENT},
    "linear": {"model_type": "minimax", "num_local_experts": 2, "head_dim": 128, "num_key_value_heads": 8},
    "side by side, with inputs and a shared cache": {"model_type": "gemma4_text", **GEMMA4},
    "sinks": {"model_type": "gpt_oss", "num_local_experts": 8, "rope_parameters": {"rope_type": "default"}},
    "gated delta net": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], **DELTA},
    "Mamba-2 and latent experts": {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E", **MAMBA},
    "short convolution": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "hidden_size": 1024},
    "cut down": {"model_type": "nemotron-nas", "block_configs": CUT},
}


@pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)
def test_peak_memory_is_within_the_plan(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config))
    command = [sys.executable, "-c", PROGRAM, tmp_path, json.dumps(OPTIONS)]
    grown, listed, peak, planned_peak = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert listed > 8 * UNLISTED_BYTES
    assert 0.7 * listed < grown <= listed + UNLISTED_BYTES
    assert peak <= planned_peak
