"""The options of the planner and the runner: the user's flags, checked and normalized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

FloatType = Literal["bf16", "fp16", "fp32"]
KvType = Literal["bf16", "fp16", "fp32", "fp8_e4m3", "fp8_e5m2", "int8"]
DeviceKind = Literal["cpu", "cuda"]  # where a buffer lies, and so which back end computes with it

MAX_IMAGE_PIXELS = 25_000_000  # takes a photograph of 24 megapixels


@dataclass(frozen=True)
class Speculation:
    """The settings of n-gram speculative decoding, under vLLM's names."""

    num_speculative_tokens: int
    prompt_lookup_max: int
    prompt_lookup_min: int


@dataclass(frozen=True)
class DraftModel:
    """The settings of speculative decoding with a draft model, under vLLM's names."""

    model: str
    num_speculative_tokens: int
    max_model_len: int | None = None
    quantization: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Options:
    """The checked flags that a plan depends on. `None` leaves a choice to the model's config or to the planner."""

    dtype: FloatType | None = None
    kv_cache_dtype: KvType | None = None
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)
    disable_sliding_window: bool = False
    dummy_weights: bool = False
    config_format: Literal["auto", "hf", "mistral"] = "auto"
    load_format: Literal["auto", "safetensors", "mistral", "gguf"] = "auto"
    quantization: str | None = None  # what to quantize to while loading, or the checkpoint's own format
    int8_activations: bool = False  # a CPU rounds the inputs of GEMMs with 4-bit integer weights to 8 bits
    task: Literal["auto", "generate", "pool", "embed", "classify"] = "auto"  # `pool` leaves the kind to the model
    pooler_config: Mapping[str, Any] = field(default_factory=dict)

    max_model_len: int | Literal["auto"] | None = None
    allow_long_max_model_len: bool = False
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    long_prefill_token_threshold: int = 0
    enable_prefix_caching: bool = True
    speculation: Speculation | DraftModel | None = None
    max_loras: int = 0  # slots for adapters
    max_lora_rank: int = 16

    language_model_only: bool = False
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_image_pixels: int = MAX_IMAGE_PIXELS

    memory_limit: int | None = None
    gpu_memory_utilization: float | None = None  # on a CPU host, a share of its RAM, as in vLLM
    gpu_memory_limit: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_host_bytes: int | None = None
    kv_disk_bytes: int | None = None
    kv_disk_dir: str | None = None
    offload_weight_bytes: int = 0
    offload_only_experts: bool = False  # those bytes are of routed experts, not of whole layers

    # In GB/s. They change only the estimates of `plan`.
    ram_bandwidth: float | None = None
    bus_bandwidth: float | None = None
    disk_bandwidth: float | None = None

    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    on_ray: bool = False  # the ranks run on a Ray cluster, not in child processes
    enforce_eager: bool = False
    async_scheduling: bool | None = None  # schedule a step while the last one runs; by default, on a GPU
    engine_loop: Literal["auto", "thread", "process"] = "auto"  # where it runs; by default, beside a GPU, in a process
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["cpu", "reference"] = "cpu"  # the kernels for a CPU

    @property
    def kernels_use_torch(self) -> bool:
        """Whether a rank on a CPU computes with torch, and so needs its memory and its threads."""
        return self.backend != "cpu"
