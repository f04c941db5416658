"""Models with the shapes of real ones and random weights. Together they run every kernel, format and library."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options, Speculation
from tonnage.core.sizes import GIB, MIB
from tonnage.engine.startup.preflight import plan_here, require_fit
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.plan import Plan
from tonnage.planner.precision import as_run_on
from tonnage.spec.model import ModelSpec
from tonnage.spec.traversal import map_matrices
from tonnage.spec.weights.formats import Ggml, GgmlNumber
from tonnage.spec.weights.tensors import Matrix

_EMPTY_CONFIG = Path(__file__).with_name("blank")
_SETTINGS = {"dummy_weights": True, "enable_prefix_caching": False, "max_num_seqs": 64}


@dataclass(frozen=True)
class Sample:
    """A config.json, and fields of `Options`. With `gguf_types`, its matrices take those in turn."""

    name: str
    config: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    gguf_types: tuple[GgmlNumber, ...] = ()

    def variant(self, name: str, config: Mapping[str, Any] = {}, **settings: Any) -> "Sample":
        return Sample(f"{self.name}, {name}", {**self.config, **config}, {**self.settings, **settings}, self.gguf_types)

    def as_gguf(self, *types: GgmlNumber) -> "Sample":
        return replace(self, name=f"{self.name}, GGUF {' '.join(types).upper()}", gguf_types=types)

    def with_config(self, **values: Any) -> "Sample":
        return replace(self, config={**self.config, **values})

    def prepare(self, gpu: Gpu | None) -> tuple[ModelFiles, ModelSpec, Plan, Options]:
        """What an `EngineCore` takes, on this one GPU or on the CPU."""
        settings: dict[str, Any] = {**_SETTINGS, **self.settings}
        options = Options(hf_overrides=self.config, device="cuda" if gpu else "cpu", **settings)
        files, gpus = ModelFiles.open(str(_EMPTY_CONFIG)), (gpu,) if gpu else ()
        spec = as_run_on(_with_types(load_spec(files, options), self.gguf_types), gpus, options)
        plan = plan_here(spec, options, gpus)
        require_fit(plan, files)
        return files, spec, plan, options


def _with_types(spec: ModelSpec, types: tuple[GgmlNumber, ...]) -> ModelSpec:
    turns = itertools.cycle(types)

    @functools.cache  # a tied head stays its embedding
    def typed(matrix: Matrix) -> Matrix:
        if matrix.kept_as != "stored":
            return matrix
        quantized = Ggml(next(turns))
        return replace(matrix, parts=tuple(replace(part, quantized=quantized) for part in matrix.parts))

    return map_matrices(spec, typed) if types else spec


def _model(name: str, architecture: str, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any) -> Sample:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 2, "vocab_size": 32768}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 16384}
    return Sample(name, {"architectures": [architecture], "dtype": "bfloat16", **sizes, **more})


def _stored(method: str, **settings: Any) -> dict[str, Any]:
    return {"quantization_config": {"quant_method": method, **settings}}


GPTQ = _stored("gptq", bits=4, group_size=128)
FP8 = _stored("modelopt", quant_algo="FP8_PER_CHANNEL_PER_TOKEN")
_FP8_BLOCKS = _stored("fp8", weight_block_size=[128, 128], activation_scheme="dynamic")
_AWQ, _NVFP4 = _stored("awq", bits=4, group_size=128), _stored("modelopt", quant_algo="NVFP4")

LLAMA = _model("Llama 8B", "LlamaForCausalLM", 4096, 14336, 32, 8, vocab_size=128256, rope_theta=500000.0)
LLAMA_INT4, LLAMA_FP8 = LLAMA.variant("GPTQ int4", GPTQ), LLAMA.variant("FP8", FP8)
HYBRID = _model("Qwen3.5 9B", "Qwen3_5ForCausalLM", 4096, 12288, 16, 4, vocab_size=248320, num_hidden_layers=4)
EXPERTS = _model(
    "Qwen3 30B-A3B", "Qwen3MoeForCausalLM", 2048, 6144, 32, 4,
    head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
)  # fmt: skip
_SMALL = _model("Llama 1B", "LlamaForCausalLM", 2048, 8192, 32, 8)
_LATENT = _model(
    "DeepSeek V2 Lite", "DeepseekV2ForCausalLM", 2048, 10944, 16, 16,
    q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408, first_k_dense_replace=1,
)  # fmt: skip
_GEMMA = _model(
    "Gemma 4 E2B", "Gemma4ForCausalLM", 1536, 6144, 8, 1,
    head_dim=256, global_head_dim=512, sliding_window=512, num_hidden_layers=4, num_kv_shared_layers=2,
    layer_types=["sliding_attention", "full_attention"] * 2, hidden_size_per_layer_input=256,
    vocab_size_per_layer_input=32768, final_logit_softcapping=30.0,
)  # fmt: skip
_GEMMA_TEXT = _model("", "", 2560, 10240, 8, 4, head_dim=256, sliding_window=1024, model_type="gemma3_text").config
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 1, "num_attention_heads": 16}
_IMAGES = Sample(
    "Gemma 3 4B with images",
    {"architectures": ["Gemma3ForConditionalGeneration"], "dtype": "bfloat16", "image_token_index": 9}
    | {"text_config": _GEMMA_TEXT, "vision_config": _TOWER | {"image_size": 896, "patch_size": 14}},
)
_LIGHTNING = _model(
    "MiniMax with 4 experts", "MiniMaxForCausalLM", 6144, 9216, 64, 8,
    head_dim=128, num_local_experts=4, num_experts_per_tok=2, layer_types=["linear_attention", "full_attention"],
)  # fmt: skip
_MAMBA = _model(
    "Nemotron 3 Super with 32 experts", "NemotronHForCausalLM", 4096, 2688, 32, 2,
    hybrid_override_pattern="M*E", mamba_num_heads=128, n_groups=8, n_routed_experts=32, num_experts_per_tok=22,
    moe_latent_size=1024, moe_intermediate_size=2688, moe_shared_expert_intermediate_size=5376,
)  # fmt: skip
_SHORT_CONV = _model("LFM2.5 1.2B", "Lfm2ForCausalLM", 2048, 12288, 32, 8, layer_types=["conv", "full_attention"])
_SPILLING = {"kv_cache_memory_bytes": 16 * MIB, "kv_host_bytes": GIB // 8, "kv_disk_bytes": 0}

SAMPLES = (
    LLAMA,
    LLAMA_INT4,
    LLAMA_FP8,
    HYBRID,
    EXPERTS,
    EXPERTS.variant("AWQ int4", _AWQ),
    _model("gpt-oss 20B, MXFP4", "GptOssForCausalLM", 2880, 2880, 64, 8, num_local_experts=32, **_stored("mxfp4")),
    _LATENT,
    _GEMMA,
    EXPERTS.variant("FP8 in blocks, FP8 cache", _FP8_BLOCKS, kv_cache_dtype="fp8_e4m3"),
    EXPERTS.variant("NVFP4", _NVFP4),
    EXPERTS.variant("int8 while loading, int8 cache", quantization="int8", kv_cache_dtype="int8"),
    _SMALL.variant("int4 while loading, adapters", quantization="int4", max_loras=2),
    _SMALL.variant("drafts", speculation=Speculation(4, 3, 1)),
    _SMALL.variant("fp16, GPTQ with act-order", _stored("gptq", bits=4, group_size=128, desc_act=True), dtype="fp16"),
    _SMALL.variant("MXFP4, spilling", _stored("modelopt", quant_algo="MXFP4"), **_SPILLING),
    _IMAGES,
    _LIGHTNING,
    _MAMBA,
    _SHORT_CONV,
    EXPERTS.as_gguf("q4_k", "q5_k", "q6_k"),
    _SMALL.as_gguf("q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs"),
)
ON_CPU = replace(
    _model("A Llama of 126M", "LlamaForCausalLM", 1024, 4096, 16, 4, num_hidden_layers=4),
    settings={"max_model_len": 1024, "max_num_seqs": 16, "kv_cache_memory_bytes": 16 * MIB},
)
