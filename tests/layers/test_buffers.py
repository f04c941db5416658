"""What the specs declare, and so what the plan allocates, against what a recorded forward pass uses."""

from unittest import mock

import numpy as np
import pytest

from tests.support import planning
from tonnage.core.options import Options
from tonnage.core.sizes import round_up
from tonnage.kernels.cpu.backend import CpuProgram
from tonnage.kernels.cuda.scratch import CudaScratchSizes
from tonnage.layers.graph_builder import GraphBuilder
from tonnage.planner.ladder import make_plan
from tonnage.runner.loader.checkpoint import RandomWeights
from tonnage.runner.runner import Runner
from tonnage.spec.lora import with_adapter_slots
from tonnage.spec.model import AdapterSlots
from tonnage.spec.sublayers.buffers import Arena
from tonnage.spec.weights.layout import BLOCK
from tonnage.spec.weights.tensors import FLOAT_BYTES

_SMALL = {"hidden_size": 64, "intermediate_size": 200, "num_hidden_layers": 2, "vocab_size": 128}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 24}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
_LATENT = {"q_lora_rank": 72, "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 48}
_LATENT |= {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 8}
_LATENT |= {"moe_intermediate_size": 32, "n_group": 2, "topk_group": 1}
_DELTA_NET = {"full_attention_interval": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MODELS = {
    "Llama": {},
    "Gemma2": {},
    "Gemma4": {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
    | {"global_head_dim": 96, "attention_k_eq_v": True, "vocab_size_per_layer_input": 128}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
    "GptOss": _EXPERTS,
    "Mixtral": _EXPERTS,
    "DeepseekV3": _LATENT,
    "MiniMax": _EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
    "Qwen3Next": _DELTA_NET | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "MiniMaxM2": _EXPERTS,
    "Qwen3_5": _DELTA_NET,
    "NemotronH": {"hybrid_override_pattern": "M*E-", "mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8}
    | {"moe_latent_size": 104, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8, "num_key_value_heads": 1},
}


def record(spec, plan, options):
    """The arenas that were allocated, and the arguments of each native call."""
    with (
        mock.patch.object(CpuProgram, "_add", autospec=True, side_effect=CpuProgram._add) as add,
        mock.patch.object(GraphBuilder, "tensor", autospec=True, side_effect=GraphBuilder.tensor) as tensor,
    ):
        Runner(RandomWeights(), spec, plan, options, lambda _: None).close()
    return tensor.call_args.args[0]._arenas, [call.kwargs for call in add.call_args_list]


def bytes_reached(arena, array):
    """From the arena's start to the array's end, or 0 if it lies elsewhere."""
    if not isinstance(array, np.ndarray) or not np.may_share_memory(arena, array):
        return 0
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return array.ctypes.data - arena.ctypes.data + last + array.itemsize


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("model", _MODELS)
def test_the_declared_buffers_are_those_that_a_recorded_program_uses(model, lora):
    options = Options(max_model_len=64, kv_cache_memory_bytes=1 << 22)
    spec = planning.spec_of(planning.config(f"{model}ForCausalLM", **_SMALL | _MODELS[model]), options)
    spec = with_adapter_slots(spec, AdapterSlots(2, 8)) if lora else spec
    plan = make_plan(spec, planning.machine(), options).stages[0]
    arenas, calls = record(spec, plan, options)

    used = {}
    for name, arena in arenas.items():
        used[name] = max(bytes_reached(arena, argument) for call in calls for argument in call.values())
    assert used == {name: plan.buffers[name] for name in Arena if name in plan.buffers}

    cpu_operand_bytes, gpu_operand_bytes = [], [4 * spec.hidden_size]
    # The first back end in a process also checks its kernels, on matrices of its own.
    for gemm in (call for call in calls if "weight" in call and call["weight"].spec.parts[0].module != "check"):
        weight, choices, vectors = gemm["weight"], gemm["out"][0, ..., 0].size, gemm["x"][0, ..., 0].size
        cpu_operand_bytes.append(4 * choices * round_up(weight.spec.inputs, BLOCK))
        gpu_operand_bytes.append(FLOAT_BYTES[weight.dtype] * vectors * weight.spec.inputs)
    assert plan.buffers["shared_scratch"] == plan.step.rows * max(cpu_operand_bytes)
    assert CudaScratchSizes(spec).scratch_bytes(1, 1)["operand"] == max(gpu_operand_bytes)
