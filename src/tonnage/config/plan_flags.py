"""The flags that a plan depends on. A wrong value of any other stops `serve`, but not `plan` or `doctor`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tonnage.config.flag_table import flag_name
from tonnage.core.errors import InputError

T = TypeVar("T")

PLAN_FLAGS = frozenset(
    {
        *("model", "revision", "download_dir", "hf_token", "config_format", "quantization", "dtype"),
        *("hf_overrides", "rope_scaling", "rope_theta", "disable_sliding_window"),
        *("runner", "convert", "task", "pooler_config", "override_pooler_config"),
        *("enable_lora", "lora_modules", "max_loras", "max_lora_rank"),
        *("limit_mm_per_prompt", "language_model_only", "mm_processor_kwargs", "max_image_pixels"),
        *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "device", "enforce_eager"),
        *("memory_limit", "gpu_memory_utilization", "gpu_memory_limit", "cpu_offload_gb"),
        *("kv_cache_memory_bytes", "kv_cache_dtype", "kv_host_bytes", "swap_space", "kv_offloading_size"),
        *("kv_disk_bytes", "kv_disk_dir", "tensor_parallel_size", "pipeline_parallel_size"),
        *("config", "gpu", "gpu_count"),
    }
)


def without_refused(use: Callable[[dict[str, Any]], T], flags: Mapping[str, Any], refusals: dict[str, str]) -> T:
    """Calls `use` with the flags, less those that it refuses and that no plan depends on.

    Each one that is left out is added to `refusals`, by name, with the reason.
    """
    kept = {name: value for name, value in flags.items() if name not in refusals}
    while True:
        try:
            return use(kept)
        except InputError as error:
            if error.param is None or error.param in PLAN_FLAGS or kept.pop(error.param, None) is None:
                raise
            # One flag may be refused only because another was left out.
            follows = any(f"needs {flag_name(name)}" in str(error) for name in refusals)
            refusals[error.param] = "" if follows else str(error)
